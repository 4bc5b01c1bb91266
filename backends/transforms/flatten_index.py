"""Turns indexing with several tensors into one lookup along one dim."""

from __future__ import annotations

import math

import torch
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule, Node

from etnpu.backends.transforms.folding.constant_analysis import is_static
from etnpu.backends.transforms.rewrite.emitter import arguments
from etnpu.backends.transforms.rewrite.rules import DialectEmitter, apply_rules, dtype_of, is_dequantized

aten = torch.ops.aten


class FlattenIndex(ExportPass):
    """`x[rows, columns]` becomes `x.flatten()[rows * width + columns]`, for any number and place of indices."""

    def call(self, graph_module: GraphModule) -> PassResult:
        rules = dict.fromkeys(("index", "_unsafe_index"), flatten_index)
        return PassResult(graph_module, apply_rules(graph_module, rules))


class WrapNegativeIndices(ExportPass):
    """Counts the positions of a single lookup from the start, for a backend that misreads negative ones."""

    def call(self, graph_module: GraphModule) -> PassResult:
        return PassResult(graph_module, apply_rules(graph_module, {"index": _wrap}))


def is_single_lookup(node: Node) -> bool:
    """Whether an `index` node has just one tensor, last in its list, that holds positions and has a dim."""
    *leading, last = arguments(node)["indices"]
    return all(index is None for index in leading) and last is not None and _holds_positions(last) and _rank(last) > 0


def flatten_index(node: Node, emit: DialectEmitter) -> Node | None:
    data: Node = node.args[0]  # type: ignore[assignment]
    indices = {dim: index for dim, index in enumerate(arguments(node)["indices"]) if index is not None}
    values = [n.meta["val"] for n in (node, *node.all_input_nodes)]
    if is_single_lookup(node) or is_dequantized(data) or not all(map(_holds_positions, indices.values())):
        return None
    if not indices or not all(is_static(v) and 0 < v.numel() < 2**31 for v in values):
        return None

    shape, dims = data.meta["val"].shape, list(indices)
    others = [dim for dim in range(len(shape)) if dim not in indices]
    # Adjacent indices put their result in their own place. Separated ones put it first.
    before = others[: dims[0]] if dims[-1] - dims[0] < len(dims) else []
    after = others[len(before) :]
    if (order := [*before, *dims, *after]) != sorted(order):
        data = emit(aten.permute.default, data, order)
    groups = [group for group in (before, dims, after) if group]
    data = emit.reshape(data, [math.prod(shape[dim] for dim in group) for group in groups])

    rank = max(map(_rank, indices.values()))
    position = None
    for dim, index in indices.items():
        index = emit.reshape(emit.cast(index, torch.int64), [*[1] * (rank - _rank(index)), *index.meta["val"].shape])
        index = _from_start(emit, index, shape[dim])
        position = (
            index if position is None else emit(aten.add.Tensor, emit(aten.mul.Tensor, position, shape[dim]), index)
        )
    flat = emit.reshape(position, [position.meta["val"].numel()])  # type: ignore[arg-type, union-attr]
    picked = emit(aten.index_select.default, data, 1 if before else 0, flat)
    return emit.reshape(picked, list(node.meta["val"].shape))


def _wrap(node: Node, emit: DialectEmitter) -> Node | None:
    data, indices = arguments(node).values()
    if not is_single_lookup(node) or not isinstance(size := data.meta["val"].shape[len(indices) - 1], int):
        return None
    node.update_arg(1, [*indices[:-1], _from_start(emit, indices[-1], size)])
    return node


def _from_start(emit: DialectEmitter, index: Node, size: int) -> Node:
    return emit(aten.where.self, emit(aten.lt.Tensor, index, 0), emit(aten.add.Tensor, index, size), index)


def _holds_positions(index: Node) -> bool:
    return dtype_of(index) not in (torch.bool, torch.uint8)


def _rank(node: Node) -> int:
    return node.meta["val"].dim()
