"""Keeps an ATen graph valid after some of its values were replaced by equal ones with other strides."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from etnpu._compat.private.torch import OpOverload, tree_leaves
from etnpu.backends.transforms.strided.storage import example_view
from etnpu.exir.graph.aliases import Aliases, input_sharing_memory, recompute, written_by
from etnpu.exir.graph.builder import Builder

aten = torch.ops.aten

AS_RESHAPE = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}


def refresh_strides(graph: Graph, replacements: Iterable[Node], aliases: Aliases | None) -> None:
    """Follows the new strides from `replacements` for as long as they differ from the old.

    Two things depend on strides. A `view` may no longer be possible, and becomes a `reshape`. And `reshape` or
    `contiguous` may start or stop copying, which changes what an in-place op reaches. So memory that is
    written to, by `aliases` from before the change, gets its old strides back.
    """
    changed = set(replacements)
    for node in list(graph.nodes):
        if not _can_recompute(node) or changed.isdisjoint(node.all_input_nodes):
            continue
        old = node.meta["val"]
        new = node.meta["val"] = _recompute_or_repair(node)
        differs = _strides(old) != _strides(new)
        if aliases and aliases.owner(node) is node and aliases.writes(node) and isinstance(old, torch.Tensor):
            has_views = any(not written_by(view) for view in aliases.views(node))
            if input_sharing_memory(node, new) or (differs and has_views):
                users = list(node.users)
                build = Builder(node)
                restored = copy_with_strides_of(old, node, build)
                _move_before_its_copy(node, restored)
                for user in users:
                    user.replace_input_with(node, restored)
                continue
        if differs:
            changed.add(node)


def copy_with_strides_of(model: torch.Tensor, node: Node, build: Builder) -> Node:
    """A copy of `node` whose dims lie in memory in the order of those of `model`."""
    order = example_view(model).memory_order
    if model.is_contiguous():
        return build(aten.clone.default, node, memory_format=torch.contiguous_format)
    packed = build(aten.clone.default, build(aten.permute.default, node, order), memory_format=torch.contiguous_format)
    return build(aten.permute.default, packed, [order.index(dim) for dim in range(len(order))])


def _move_before_its_copy(node: Node, copy: Node) -> None:
    while copy.args[0] is not node:
        copy = copy.all_input_nodes[0]
    copy.prepend(node)


def _can_recompute(node: Node) -> bool:
    is_op = isinstance(node.target, OpOverload) or node.target is operator.getitem
    has_values = all("val" in x.meta for x in (node, *node.all_input_nodes))
    # Running an op with a data-dependent size again would give that size a new symbol.
    return is_op and has_values and bool(_strides(node.meta["val"])) and not node.meta.get("unbacked_bindings")


def _recompute_or_repair(node: Node) -> Any:
    try:
        return recompute(node)
    except (RuntimeError, ValueError):
        if node.target in AS_RESHAPE:
            node.target = AS_RESHAPE[node.target]
        else:
            first = node.all_input_nodes[0]
            packed = Builder(node)(aten.clone.default, first, memory_format=torch.contiguous_format)
            node.replace_input_with(first, packed)
        return recompute(node)


def _strides(value: Any) -> list[str]:
    """As text, since comparing symbolic strides would add guards."""
    return [str(x.stride()) for x in tree_leaves(value) if isinstance(x, torch.Tensor)]
