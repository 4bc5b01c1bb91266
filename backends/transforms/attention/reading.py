"""How a product reads a cache: through which view, and after which write."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from etnpu.backends.transforms.strided.movement_views import moved_from
from etnpu.backends.transforms.strided_plan.strided_view import View, merge_dims
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op, is_integer, is_static, shape_of
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten


class Write(NamedTuple):
    """`node` is the cache with `rows` at `positions` along `dim`."""

    node: Node
    dim: int
    positions: Node
    rows: Node


class Reading(NamedTuple):
    """`view` shows `state` as [groups..., positions, depth]. Each group serves `repeats` heads in a row."""

    state: Node
    write: Write | None
    view: View
    repeats: int

    @property
    def view_of_rows(self) -> View:
        """The same view of the new rows, which have fewer positions."""
        length, step = self.view.dims[-2]
        count = math.prod(shape_of(self.write.positions)) if self.write else 0

        def shortened(distance: int) -> int:
            outer, inner = divmod(distance, length * step)
            return outer * count * step + inner

        *groups, _, depth = ((size, shortened(stride)) for size, stride in self.view.dims)
        return View.of_dims([*groups, (count, step), depth], shortened(self.view.offset))


def reading_of(operand: Node, heads: Sequence[int], stored: Stored, *, is_transposed: bool = False) -> Reading | None:
    """`operand` is [..., positions, depth] or its transpose. Its first dims broadcast, or repeat, to `heads`."""
    *lead, rows, columns = View.contiguous(shape_of(operand)).dims
    lead = [(1, 0)] * (len(heads) - len(lead)) + lead
    dims = [dim for (size, stride), wanted in zip(lead, heads) for dim in ((size, stride), (wanted // size, 0))]
    matrix = [columns, rows] if is_transposed else [rows, columns]
    view: View | None = View.of_dims([*dims, *matrix])
    while view and (moved := _moved_from(operand)):
        operand, view = moved[0], view.through(moved[1])
    write = write_of(operand)
    state = operand.all_input_nodes[0] if write else operand
    if not view or not stored.is_state(state) or view.size[-2:] != tuple(size for size, _ in matrix):
        return None
    groups = merge_dims(view.dims[:-2])
    repeats = groups.pop()[0] if groups and not groups[-1][1] else 1
    view = View.of_dims([*groups, *view.dims[-2:]], view.offset)
    if not view.is_nested or (write and not _runs_along(view, View.contiguous(shape_of(state)), write.dim)):
        return None
    return Reading(state, write, view, repeats)


def write_of(node: Node) -> Write | None:
    """For `index_copy`, and for an assignment through one tensor of positions."""
    op = Op(node)
    if op.is_(aten.index_copy.default):
        write = Write(node, op.dims[0], op["index"], op["source"])
    elif op.is_(aten.index_put.default) and not op["accumulate"] and sum(map(bool, op["indices"])) == 1:
        dim = next(dim for dim, index in enumerate(op["indices"]) if index)
        write = Write(node, dim, op["indices"][dim], op["values"])
    else:
        return None
    index, rows = Op(write.positions), Op(write.rows)
    if not all(map(is_static, op.tensors)) or not is_integer(index.dtype) or index.rank > 1 or rows.dtype != op.dtype:
        return None
    is_whole = rows.value.numel() * op.shape[write.dim] == op.value.numel() * index.value.numel() > 0
    return write if is_whole else None


def _runs_along(view: View, whole: View, dim: int) -> bool:
    """Whether the view's positions are those of `dim`, and nothing else in the view moves along it."""
    length, step = whole.dims[dim]
    others = [*view.dims[:-2], view.dims[-1]]
    inner = View.of_dims([each for each in others if each[1] % (length * step)], view.offset % (length * step))
    return view.dims[-2] == (length, step) and inner.fits(step)


def _moved_from(node: Node) -> tuple[Node, View] | None:
    """As `moved_from`, and also for the ops that repeat heads, and for a cast that changes nothing."""
    op = Op(node)
    if not op.is_(aten.repeat_interleave.self_int, aten.repeat.default, Kind.CAST):
        return moved_from(node)
    source = op.source
    if not is_static(source.value) or (source.dtype, source.rank) != (op.dtype, op.rank):
        return None
    pairs = [[dim, (size // dim[0], 0)] for dim, size in zip(View.contiguous(source.shape).dims, op.shape)]
    return source.node, View.of_dims([dim for pair in pairs for dim in (pair[::-1] if op.is_(aten.repeat) else pair)])
