"""Plans the reading and the writing of a strided view as reshapes, slices, permutes and concatenations.

The storage starts as one row. The view's dims are taken from the widest stride to the narrowest, and each
turns every row into `size` shorter rows that hold what the remaining dims need. Where those rows do not
overlap, that is a slice and a reshape. Where they do, it is shifted slices side by side, or a gather of whole
blocks. What is left at the end is the view's elements in memory order, to be permuted and expanded.
A write takes the rows apart in the same way, and joins them again around the new values.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from etnpu.backends.transforms.strided_plan.movement import (
    MIN_RANK_LIMIT,
    Step,
    broadcast,
    cut,
    gather,
    join,
    pick,
    reshape,
    slice_along,
    steps,
    transpose,
    with_axis,
)
from etnpu.backends.transforms.strided_plan.strided_view import Dim, View, merge_dims

_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Limits:
    max_rank: int = 5
    max_pieces: int = 8  # slices in one concatenation of windows
    max_steps: int = 96  # ops for one view
    max_growth: int = 4  # an intermediate's size over that of the storage or the result, whichever is larger
    small_table: int = 2048  # indices that cost less than the ops that would avoid them
    max_table: int = 2**20  # indices

    def __post_init__(self) -> None:
        if self.max_rank < MIN_RANK_LIMIT:
            raise ValueError(f"max_rank is {self.max_rank}, and permuting takes at least {MIN_RANK_LIMIT} dims")


class TableTooLarge(Exception):
    """Only an index table describes the view, and the limits forbid it."""


def plan_read(storage: Step, view: View, limits: Limits) -> Step:
    """The plan for `view` of the elements of `storage`. The view is not empty, and fits."""
    _check(storage, view)
    moving = view.moving_dims
    budget = limits.max_growth * max(storage.numel, view.packed.numel)
    x = _read_box(storage, view, limits.max_rank) or _read_runs(storage, view.runs, view.offset, budget, limits)
    x = transpose(x, [view.size[dim] for dim in moving], [moving.index(dim) for dim in sorted(moving)], limits.max_rank)
    unexpanded = [size if dim in moving else 1 for dim, size in enumerate(view.size)]
    plan = reshape(broadcast(x, unexpanded, view.size, limits.max_rank), view.size)
    if len(steps(plan)) > limits.max_steps:
        return reshape(_gather_dims(storage, 1, merge_dims(view.dims), view.offset, limits), view.size)
    return plan


def plan_write(storage: Step, view: View, values: Step, limits: Limits) -> Step:
    """The plan for `storage` with `values` in the place of `view`. Of values with one address, any may win."""
    _check(storage, view)
    if view.is_nested:
        ordered = transpose(values, view.size, view.memory_order, limits.max_rank)
        plan = reshape(_write_runs(storage, 1, view.runs, view.offset, ordered, limits.max_rank), storage.shape)
        if len(steps(plan)) <= limits.max_steps:
            return plan
    _check_table(view.extent, view.extent + view.numel, limits)
    old = cut(storage, 1, view.offset, view.offset + view.extent, limits.max_rank)
    both = join([old, values], 1, limits.max_rank)
    new = gather(both, 1, 1, _Overwrite(view), view.extent, limits.max_rank)
    return reshape(_splice(storage, 1, view.offset, new, limits.max_rank), storage.shape)


@dataclass(frozen=True)
class _Overwrite:
    """Indices into a view's extent followed by its new values."""

    view: View

    def addresses(self) -> np.ndarray:
        table = np.arange(self.view.extent)
        table[self.view.addresses() - self.view.offset] = self.view.extent + np.arange(self.view.numel)
        return table


def _check(storage: Step, view: View) -> None:
    if not view.numel or not view.fits(storage.numel):
        raise ValueError(f"the view ({view}) is empty or outside a storage of {storage.numel} elements")


def _check_table(count: int, bound: int, limits: Limits) -> None:
    if count > limits.max_table:
        raise TableTooLarge(f"it needs a table of {count:,} indices, and the limit is {limits.max_table:,}")
    if bound - 1 > _INT32_MAX:
        raise TableTooLarge(f"it needs indices up to {bound - 1:,}, which is past int32")


def _read_box(x: Step, view: View, max_rank: int) -> Step | None:
    """The view by one slice of each dim that `x` already has, if it is that. An NPU pays for long, flat tensors."""
    if not 0 < len(x.shape) <= max_rank:
        return None
    corners = (np.unravel_index(address, x.shape) for address in (view.offset, view.offset + view.extent - 1))
    spans = [range(first, last + 1) for first, last in zip(*corners)]
    if not all(spans) or View(tuple(map(len, spans)), View.contiguous(x.shape).stride).runs != view.runs:
        return None
    for axis, span in enumerate(spans):
        x = x if len(span) == x.shape[axis] else slice_along(x, axis, span)
    return x


def _read_runs(x: Step, runs: list[Dim], offset: int, budget: int, limits: Limits) -> Step:
    rows = 1
    for at, (count, stride) in enumerate(runs):
        width = View.of_dims(runs[at + 1 :]).extent
        if width <= stride:
            x, offset = _spaced(x, rows, offset, count, stride, width, limits.max_rank)
        elif windows := _overlapping(x, rows, offset, count, stride, width, budget, limits):
            x, offset = windows, 0
        else:
            return _gather_dims(x, rows, runs[at:], offset, limits)
        rows *= count
    return cut(x, rows, offset, offset + 1, limits.max_rank)


def _spaced(x: Step, rows: int, offset: int, count: int, stride: int, width: int, max_rank: int) -> tuple[Step, int]:
    """`count` rows for each row, every one holding a window, and where in them the window starts."""
    length = x.numel // rows
    unit = math.gcd(length, stride) if width > 1 else 1
    first, inside = divmod(offset, unit)
    if inside + width <= unit:
        step = stride // unit
        return pick(x, rows, unit, range(first, first + count * step, step), max_rank), inside
    start = max(0, min(offset, length - count * stride))
    return _stretch(x, rows, start, count * stride, max_rank), offset - start


def _stretch(x: Step, rows: int, start: int, length: int, max_rank: int) -> Step:
    """`length` elements of each row from `start`. Past the row's end, it repeats values that nothing will read."""
    missing = start + length - x.numel // rows
    if missing <= 0:
        return cut(x, rows, start, start + length, max_rank)
    kept = cut(x, rows, start, x.numel // rows, max_rank)
    return join([kept, cut(x, rows, 0, missing, max_rank)], rows, max_rank)


def _overlapping(
    x: Step, rows: int, offset: int, count: int, stride: int, width: int, budget: int, limits: Limits
) -> Step | None:
    """`count` rows for each row, every one starting with a window. None where most of that would go unread."""
    max_rank = limits.max_rank
    shifts = -(-width // stride)
    if rows * count * width > budget:
        return None
    if count <= min(shifts, limits.max_pieces):
        starts = range(offset, offset + count * stride, stride)
        return join([cut(x, rows, start, start + width, max_rank) for start in starts], rows, max_rank)
    if shifts <= limits.max_pieces:
        if x.numel // rows % stride == 0 and offset % stride == 0:
            x, _ = with_axis(x, rows, stride, max_rank)
        pieces = []
        for shift in range(0, width, stride):
            part = min(stride, width - shift)
            piece, start = _spaced(x, rows, offset + shift, count, stride, part, max_rank)
            pieces.append(cut(piece, rows * count, start, start + part, max_rank))
        return join(pieces, rows * count, max_rank)
    blocks = count + shifts - 1
    x = _stretch(x, rows, offset, blocks * stride, max_rank)
    if count * shifts > limits.small_table and rows * blocks * shifts * stride <= budget:
        return _doubled(x, rows, blocks, shifts, stride, max_rank)
    _check_table(count * shifts, blocks, limits)
    return gather(x, rows, stride, View((count, shifts), (1, 1)), count * shifts, max_rank)


def _doubled(x: Step, rows: int, blocks: int, shifts: int, unit: int, max_rank: int) -> Step:
    """Every window of `shifts` blocks. A window is two narrower ones side by side, so the width doubles each round."""
    have = 1
    while have < shifts:
        more = min(have, shifts - have)
        count, width = blocks - have - more + 1, have * unit
        x, _ = with_axis(x, rows, width, max_rank)
        left = cut(x, rows, 0, count * width, max_rank)
        right = cut(x, rows, more * width, (more + count) * width, max_rank)
        x = join([left, cut(right, rows * count, width - more * unit, width, max_rank)], rows * count, max_rank)
        have += more
    return x


def _gather_dims(x: Step, rows: int, dims: list[Dim], offset: int, limits: Limits) -> Step:
    """All of `dims` by one table, which has an index for each block that is contiguous in both storage and view."""
    *outer, (run, step) = dims or [(1, 1)]
    unit = math.gcd(run, *(stride for _, stride in outer)) if step == 1 else 1
    table = View.of_dims([*((size, stride // unit) for size, stride in outer), (run // unit, step)])
    _check_table(table.numel, table.extent, limits)
    x = cut(x, rows, offset, offset + table.extent * unit, limits.max_rank)
    return gather(x, rows, unit, table, table.numel, limits.max_rank)


def _write_runs(x: Step, rows: int, runs: list[Dim], offset: int, values: Step, max_rank: int) -> Step:
    if not runs or runs[0][1] == 1:
        return _splice(x, rows, offset, values, max_rank)
    (count, stride), length = runs[0], x.numel // rows
    aligned = offset % stride + View.of_dims(runs[1:]).extent <= stride
    start = max(0, min(offset - offset % stride if aligned else offset, length - count * stride))
    old = _stretch(x, rows, start, count * stride, max_rank)
    new = _write_runs(old, rows * count, runs[1:], offset - start, values, max_rank)
    return _splice(x, rows, start, cut(new, rows, 0, min(count * stride, length - start), max_rank), max_rank)


def _splice(x: Step, rows: int, start: int, new: Step, max_rank: int) -> Step:
    """Each row of `x` with the same row of `new` laid over it from `start`."""
    stop, length = start + new.numel // rows, x.numel // rows
    before = [cut(x, rows, 0, start, max_rank)] if start else []
    after = [cut(x, rows, stop, length, max_rank)] if stop < length else []
    return join([*before, new, *after], rows, max_rank)
