"""Data movement as plain values, within a rank limit.

A `Step` is one op and, through its inputs, the plan that leads to it. The functions here promise only the
row-major order of their result's elements. Each is free to pick the shape, and keeps the dims that its input
already has where it can, since every change of shape is one more op. `rows` says how the caller sees a
tensor: as that many rows of equal length.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from etnpu.backends.transforms.strided_plan.strided_view import Shape, View, merge_dims

MIN_RANK_LIMIT = 4  # Moving a dim past its neighbour takes: before, the two dims, after.


@dataclass(frozen=True, eq=False)
class Step:
    op: Literal["source", "reshape", "slice", "permute", "expand", "cat", "gather"]
    shape: Shape
    inputs: tuple[Step, ...] = ()
    args: tuple[Any, ...] = ()

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def unshaped(self) -> Step:
        """The same elements without a final reshape."""
        return self.inputs[0] if self.op == "reshape" else self


def steps(plan: Step, done: Any = ()) -> list[Step]:
    """The ops of a plan, each once and after its inputs, leaving out those in `done` and what only they need."""
    ordered: dict[Step, None] = {}
    stack = [plan]
    while stack:
        step = stack[-1]
        if step.op == "source" or step in ordered or step in done:
            stack.pop()
        elif waiting := [x for x in step.inputs if x.op != "source" and x not in ordered and x not in done]:
            stack.extend(reversed(waiting))
        else:
            ordered[step] = None
    return list(ordered)


def source(shape: Iterable[int], value: Any = None) -> Step:
    return Step("source", tuple(shape), args=(value,))


def reshape(x: Step, shape: Iterable[int]) -> Step:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    return x.unshaped if shape == x.unshaped.shape else Step("reshape", shape, (x.unshaped,))


def merge_leading(shape: Sequence[int], rank: int) -> Shape:
    """`shape` in at most `rank` dims: without its unit dims if need be, and then with its first dims merged."""
    if len(shape) > rank:
        shape = [size for size in shape if size != 1] or [1]
    extra = len(shape) - rank
    return (math.prod(shape[: extra + 1]), *shape[extra + 1 :]) if extra > 0 else tuple(shape)


def with_axis(x: Step, rows: int, unit: int, max_rank: int, *, exact: bool = True) -> tuple[Step, int]:
    """`x` with one dim that runs along its rows, and that dim.

    A step along the dim is `unit` elements, or without `exact`, any divisor of `unit`.
    """
    for candidate in (x.unshaped, x):
        shape = candidate.shape
        for axis in range(len(shape) if len(shape) <= max_rank else 0):
            inner = math.prod(shape[axis + 1 :])
            if math.prod(shape[:axis]) == rows and (unit == inner if exact else unit % inner == 0):
                return candidate, axis
    before, rest = _dims_dividing(x.shape, rows)
    before += [rest] * (rest > 1)
    after, rest = _dims_dividing(reversed(x.shape), unit)
    after = [rest] * (exact and rest > 1) + after[::-1]
    trailing = merge_leading(after, MIN_RANK_LIMIT - 1 - bool(before))
    leading = merge_leading(before, MIN_RANK_LIMIT - 1 - len(trailing))
    return reshape(x, (*leading, x.numel // rows // math.prod(trailing), *trailing)), len(leading)


def slice_along(x: Step, axis: int, chosen: range) -> Step:
    return Step("slice", _resized(x.shape, axis, len(chosen)), (x,), (axis, chosen[0], chosen[-1] + 1, chosen.step))


def cut(x: Step, rows: int, start: int, stop: int, max_rank: int) -> Step:
    """Elements `start:stop` of each row."""
    length = x.numel // rows
    if stop - start == length:
        return x
    x, axis = with_axis(x, rows, math.gcd(length, start, stop), max_rank, exact=False)
    unit = math.prod(x.shape[axis + 1 :])
    return slice_along(x, axis, range(start // unit, stop // unit))


def pick(x: Step, rows: int, unit: int, chosen: range, max_rank: int) -> Step:
    """Of each row, the `chosen` blocks of `unit` elements."""
    if chosen.step == 1 or len(chosen) == 1:
        return cut(x, rows, chosen[0] * unit, (chosen[-1] + 1) * unit, max_rank)
    return slice_along(*with_axis(x, rows, unit, max_rank), chosen)


def gather(x: Step, rows: int, unit: int, table: Any, count: int, max_rank: int) -> Step:
    """Of each row, the `count` blocks of `unit` elements that `table.addresses()` lists."""
    x, axis = with_axis(x, rows, unit, max_rank)
    return Step("gather", _resized(x.shape, axis, count), (x,), (axis, table))


def join(parts: Sequence[Step], rows: int, max_rank: int) -> Step:
    """Each row is the same row of every part in turn."""
    if len(parts) == 1:
        return parts[0]
    lengths = [part.numel // rows for part in parts]
    model, axis = with_axis(parts[0], rows, math.gcd(*lengths), max_rank, exact=False)
    unit = math.prod(model.shape[axis + 1 :])
    shaped = tuple(reshape(part, _resized(model.shape, axis, n // unit)) for part, n in zip(parts, lengths))
    return Step("cat", _resized(model.shape, axis, sum(lengths) // unit), shaped, (axis,))


def broadcast(x: Step, shape: Sequence[int], target: Sequence[int], max_rank: int) -> Step:
    """`x`, seen as `shape`, expanded to `target`, which has the same rank."""
    shape = list(shape)
    while growing := [dim for dim in range(len(shape)) if shape[dim] != target[dim]]:
        # The last dims first, and as many at once as the rank allows.
        for first in growing:
            grown = [*shape[:first], *target[first:]]
            small, large = (shape, grown) if len(shape) <= max_rank else merge_broadcast([shape, grown])
            if len(large) <= max_rank:
                break
        x, shape = Step("expand", tuple(large), (reshape(x, small),)), grown
    return x


def merge_broadcast(shapes: Sequence[Sequence[int]]) -> list[Shape]:
    """Shapes of one rank that broadcast together, in the fewest dims in which they still do."""
    columns = [column for column in zip(*shapes) if max(column) > 1]
    groups = [list(group) for _, group in itertools.groupby(columns, key=lambda sizes: [n > 1 for n in sizes])]
    return [tuple(math.prod(sizes[at] for sizes in group) for group in groups) or (1,) for at in range(len(shapes))]


def transpose(x: Step, shape: Sequence[int], order: Sequence[int], max_rank: int) -> Step:
    """`x`, seen as `shape`, with its dims in `order`. It takes several permutes where one would be over the rank."""
    stride = View.contiguous(shape).stride
    wanted = merge_dims([(shape[dim], stride[dim]) for dim in order])
    if len(wanted) <= 1:
        return x
    if x.unshaped.shape == tuple(shape) and len(shape) <= max_rank:
        return _permute(x.unshaped, order)
    # Blocks are numbered by where they must end up. `current` is how they lie now.
    current = sorted(range(len(wanted)), key=lambda block: -wanted[block][1])
    while len(groups := _consecutive(current)) > 1:
        if len(groups) <= max_rank:
            moves = sorted(range(len(groups)), key=lambda at: groups[at][0])
        else:
            groups, moves = _exchange(current, max_rank)
        x = _permute(reshape(x, (math.prod(wanted[block][0] for block in group) for group in groups)), moves)
        current = [block for at in moves for block in groups[at]]
    return x


def _exchange(blocks: list[int], max_rank: int) -> tuple[list[list[int]], list[int]]:
    """A swap of two stretches that puts blocks beside their successors: Christie's minimal block interchange."""
    low = next(at for at, block in enumerate(blocks) if block != at)
    low_at = blocks.index(low)
    if max_rank > MIN_RANK_LIMIT:
        high = max(blocks[low:low_at])
        first_end = blocks.index(high) + 1
        second_end = blocks.index(high + 1) if high + 1 < len(blocks) else len(blocks)
    else:  # With no room for a stretch between the two, they are neighbours.
        first_end, second_end = low_at, low_at + len(_consecutive(blocks[low_at:])[0])
    edges = [0, low, first_end, low_at, second_end, len(blocks)]
    stretches = [blocks[start:stop] for start, stop in itertools.pairwise(edges)]
    kept = [at for at, stretch in enumerate(stretches) if stretch]
    return [stretches[at] for at in kept], [kept.index(at) for at in (0, 3, 2, 1, 4) if at in kept]


def _consecutive(blocks: list[int]) -> list[list[int]]:
    groups = itertools.groupby(enumerate(blocks), key=lambda pair: pair[1] - pair[0])
    return [[block for _, block in group] for _, group in groups]


def _permute(x: Step, order: Sequence[int]) -> Step:
    return Step("permute", tuple(x.shape[dim] for dim in order), (x,), (list(order),))


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _dims_dividing(shape: Iterable[int], total: int) -> tuple[list[int], int]:
    """The first dims of `shape` whose product divides `total`, and the quotient."""
    dims = []
    for size in shape:
        if total % size:
            break
        dims += [size] * (size > 1)
        total //= size
    return dims, total
