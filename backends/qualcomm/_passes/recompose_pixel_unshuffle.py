"""Fuses view, permute and view into `pixel_unshuffle` where they move every pixel as it does."""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.exir.graph.arguments import arguments
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import same_shape

aten = torch.ops.aten

_BLOCKS_TO_CHANNELS = [0, 1, 3, 5, 2, 4]


class RecomposePixelUnshuffle(PassBase):
    """Works on ATen and edge graphs."""

    def call(self, graph_module: GraphModule) -> PassResult:
        modified = False
        for node in graph_module.graph.nodes:
            if is_op(node, Kind.RESHAPE) and (args := _unshuffle_arguments(node)):
                Builder(node).fuse(aten.pixel_unshuffle.default, *args)
                modified = True
        if modified:
            graph_module.recompile()
        return PassResult(graph_module, modified)


def _unshuffle_arguments(last: Node) -> tuple[Node, int] | None:
    permute = last.all_input_nodes[0]
    if is_op(permute, aten.contiguous) and len(permute.users) == 1:
        permute = permute.all_input_nodes[0]
    if not is_op(permute, aten.permute, aten.permute_copy):
        return None
    split, order = permute.all_input_nodes[0], arguments(permute)["dims"]
    if not is_op(split, Kind.RESHAPE) or [dim % 6 for dim in order] != _BLOCKS_TO_CHANNELS:
        return None
    image = split.all_input_nodes[0]
    n, c, h, block, w, block_width = split.meta["val"].shape
    proved = (
        isinstance(block, int)
        and same_shape([block], [block_width])
        and same_shape(image.meta["val"].shape, [n, c, h * block, w * block])
        and same_shape(last.meta["val"].shape, [n, c * block * block, h, w])
    )
    return (image, block) if proved else None
