"""Keeps `prepare_pt2e` from folding a batch norm into the layer before it where that changes the result."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node

from etnpu.backends.transforms.rewrite.driver import hidden
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.kinds import is_op
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.stored import Stored

_NORMS = torch.ops.aten.batch_norm, torch.ops.aten._native_batch_norm_legit_no_training


def only_where_sound(fuse: Callable[[GraphModule], None]) -> Callable[[GraphModule], None]:
    """Extends torchao's fusions, which rewrite a layer's weight whatever else reads that weight or the layer."""

    @functools.wraps(fuse)
    def fuse_soundly(module: GraphModule) -> None:
        stored = stored_values(module)
        norms = [Op(node, stored) for node in module.graph.nodes if is_op(node, *_NORMS)]
        with hidden(module, [norm.node for norm in norms if not _can_fold(norm, stored)]):
            fuse(module)

    return fuse_soundly


def _can_fold(norm: Op, stored: Stored) -> bool:
    layer = norm.source
    if layer.aten is None or not isinstance(layer.get("weight"), Node) or norm.get("training"):
        return False
    weights = layer.node.all_input_nodes[1:]
    if not all(map(stored.is_weight, (*weights, *norm.node.all_input_nodes[1:]))):
        return False
    has_channels_in_dim_1 = layer.rank == layer.operand("weight").rank
    is_grouped_transposed = "transpose" in layer.name and layer["groups"] > 1
    uses = {_use(reader) for weight in weights for reader in weight.users}
    return has_channels_in_dim_1 and not is_grouped_transposed and uses == {_use(layer.node)} != {None}


def _use(layer: Node) -> tuple[object, ...] | None:
    """Equal for two calls of one layer and one norm. None if anything but a norm reads the layer."""
    norm, *others = layer.users or [None]
    return (layer.target, *layer.args[1:3], *norm.args[1:]) if norm and is_op(norm, *_NORMS) and not others else None
