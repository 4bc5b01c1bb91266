"""Any chain of permutes and views, as one plain value in normal form.

A view moves no element, so a chain is its two end shapes and what it does to flat memory in between.
Two chains that do the same compare equal, which is what fuses, cancels and shares them.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from etnpu.backends.transforms.layout.dim_maps import Dims, PermuteMap, Shape, cuts_of, split_at

ANY_RANK = 64
CACHE_SIZE = 4096  # Layers repeat, so a whole model asks few distinct questions.


class Transposition(NamedTuple):
    """A permute of flat memory at its lowest rank: no unit dims, and no two dims that stay neighbours."""

    sizes: Shape
    order: Dims

    @classmethod
    def of(cls, shape: Shape, order: Dims) -> Transposition | None:
        """None if the permute moves no element."""
        real = [dim for dim, size in enumerate(shape) if size != 1]
        runs: list[list[int]] = []
        for dim in (real.index(d) for d in order if shape[d] != 1):
            if runs and runs[-1][-1] + 1 == dim:
                runs[-1].append(dim)
            else:
                runs.append([dim])
        if len(runs) < 2:
            return None
        stored = sorted(runs)
        sizes = tuple(math.prod(shape[real[dim]] for dim in run) for run in stored)
        return cls(sizes, tuple(stored.index(run) for run in runs))

    def inverse(self) -> Transposition:
        return _inverse(self)

    def on(self, shape: Shape, like: Shape = ()) -> tuple[Shape, PermuteMap] | None:
        """Swaps with a view: `shape`, split where it must be, and the permute of it that does the same.

        Unit dims can go anywhere, and go where `like` has them if the result can have that shape.
        """
        cuts = cuts_of(self.sizes)
        split = split_at(shape, cuts)
        if split is None:
            return None
        # A unit dim travels with the dim before it, and leading ones stay in front.
        place = [-1 if end == 1 else self.order.index(sum(cut < end for cut in cuts)) for end in cuts_of(split)]
        return split, with_units_like(split, tuple(sorted(range(len(split)), key=place.__getitem__)), like)


def with_units_like(shape: Shape, order: Dims, like: Shape) -> PermuteMap:
    """`order`, with its unit dims moved so that the result has the shape `like`, if that is possible."""
    real = [dim for dim in order if shape[dim] != 1]
    if len(like) != len(shape) or [shape[dim] for dim in real] != [size for size in like if size != 1]:
        return PermuteMap(order)
    units, others = (dim for dim, size in enumerate(shape) if size == 1), iter(real)
    return PermuteMap(tuple(next(units if size == 1 else others) for size in like))


@dataclass(frozen=True)
class Step:
    """One node: a permute by `order`, or a view if that is None. Its result has this `shape`."""

    shape: Shape
    order: Dims | None = None


class Rearrangement(NamedTuple):
    """What a chain does to a tensor. It has more than one stage only where two permutes cannot fuse."""

    source: Shape
    stages: tuple[Transposition, ...]
    target: Shape

    @classmethod
    def view(cls, source: Shape, target: Shape) -> Rearrangement:
        return cls(source, (), target)

    @classmethod
    def permute(cls, source: Shape, order: Dims) -> Rearrangement:
        stage = Transposition.of(source, order)
        return cls(source, (stage,) if stage else (), PermuteMap(order).shape(source))

    @property
    def is_identity(self) -> bool:
        return not self.stages and self.source == self.target

    def inverse(self) -> Rearrangement:
        return Rearrangement(self.target, tuple(stage.inverse() for stage in reversed(self.stages)), self.source)

    def then(self, other: Rearrangement, max_rank: int = ANY_RANK) -> Rearrangement:
        """Both in turn. Two permutes stay apart if fusing them would raise their rank above `max_rank`."""
        stages = self.stages
        for stage in other.stages:
            stages = _append(stages, stage, max_rank)
        return Rearrangement(self.source, stages, other.target)

    def steps(self, max_rank: int = ANY_RANK) -> tuple[Step, ...]:
        """The fewest nodes that do this. A permute keeps a neighbour's shape if its rank allows."""
        return _steps(self, max_rank)


@functools.lru_cache(CACHE_SIZE)
def _inverse(stage: Transposition) -> Transposition:
    permute = PermuteMap(stage.order)
    return Transposition(permute.shape(stage.sizes), permute.inverse().order)


@functools.lru_cache(CACHE_SIZE)
def _append(stages: tuple[Transposition, ...], second: Transposition, max_rank: int) -> tuple[Transposition, ...]:
    if not stages:
        return (second,)
    first = stages[-1]
    swapped = second.on(first.inverse().sizes)
    undone = swapped and first.inverse().on(swapped[0])
    if not swapped or not undone:
        return (*stages, second)
    middle, back = undone
    fused = Transposition.of(back.shape(middle), back.dims(swapped[1].order))
    if fused is None:
        return stages[:-1]
    if len(fused.sizes) > max(max_rank, len(first.sizes), len(second.sizes)):
        return (*stages, second)
    return _append(stages[:-1], fused, max_rank)


@functools.lru_cache(CACHE_SIZE)
def _steps(chain: Rearrangement, max_rank: int) -> tuple[Step, ...]:
    steps: list[Step] = []
    shape = chain.source
    for stage in chain.stages:
        before, permute = _spell(stage, shape, chain.target, max_rank)
        if before != shape:
            steps.append(Step(before))
        shape = permute.shape(before)
        steps.append(Step(shape, permute.order))
    return (*steps, Step(chain.target)) if shape != chain.target else tuple(steps)


def _spell(stage: Transposition, source: Shape, target: Shape, max_rank: int) -> tuple[Shape, PermuteMap]:
    forward = stage.on(source, like=target)
    if forward and forward[0] == source and len(source) <= max_rank:
        return forward
    backward = stage.inverse().on(target, like=source)
    if backward and backward[0] == target and len(target) <= max_rank:
        return backward[1].shape(target), backward[1].inverse()
    return stage.sizes, PermuteMap(stage.order)
