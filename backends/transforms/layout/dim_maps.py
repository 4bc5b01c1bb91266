"""How dims correspond across a permute or a view, as plain values.

A method that returns None declines: the two ops have no valid swap.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]
Dims = tuple[int, ...]


@dataclass(frozen=True)
class PermuteMap:
    """Dim `i` of the result is dim `order[i]` of the source."""

    order: Dims

    def shape(self, source: Shape) -> Shape:
        return tuple(source[dim] for dim in self.order)

    def dims(self, dims: Iterable[int]) -> Dims:
        """Where these dims of the source are in the result."""
        return tuple(self.order.index(dim) for dim in dims)

    def inverse(self) -> PermuteMap:
        return PermuteMap(self.dims(range(len(self.order))))


@dataclass(frozen=True)
class ViewMap:
    """A view, as the shortest runs of source dims and of target dims that hold the same elements."""

    source: Shape
    target: Shape
    groups: tuple[tuple[Dims, Dims], ...]

    @classmethod
    def between(cls, source: Shape, target: Shape, keep: Collection[int] = ()) -> ViewMap:
        """Where the target has too few unit dims for the source's, those in `keep` get theirs first."""
        if math.prod(source) != math.prod(target) or 0 in source:
            raise ValueError(f"no dim map from {source} to {target}: they must hold the same, nonzero, element count")
        groups: list[tuple[Dims, Dims]] = []
        i = j = 0
        while True:
            ours, theirs = _unit_run(source, i), _unit_run(target, j)
            groups += _pair_units(ours, theirs, keep)
            i, j = i + len(ours), j + len(theirs)
            if i == len(source):
                return cls(source, target, tuple(groups))
            i_end, j_end = i + 1, j + 1
            while (left := math.prod(source[i:i_end])) != (right := math.prod(target[j:j_end])):
                i_end, j_end = (i_end + 1, j_end) if left < right else (i_end, j_end + 1)
            groups.append((tuple(range(i, i_end)), tuple(range(j, j_end))))
            i, j = i_end, j_end

    def dim(self, dim: int) -> int | None:
        """The target dim that is exactly this source dim, as a softmax or a pad needs."""
        ours, theirs = self._group(dim)
        return theirs[0] if len(ours) == len(theirs) == 1 else None

    def dims(self, dims: Collection[int]) -> Dims | None:
        """The target dims that hold exactly the elements of these source dims, as a reduction needs."""
        touched = [group for group in self.groups if any(dim in dims for dim in group[0])]
        if not all(theirs and set(ours) <= set(dims) for ours, theirs in touched):
            return None
        return tuple(dim for _, theirs in touched for dim in theirs)

    def offset(self, dim: int, offset: int) -> tuple[int, int] | None:
        """The target dim and offset that cut the tensor where this source dim and offset do.

        A slice, a unit slice included, swaps with the view if both of its ends map.
        """
        ours, theirs = self._group(dim)
        if dim != ours[0] or not theirs:
            return None
        elements = offset * math.prod(self.source[d] for d in ours[1:])
        rows, rest = divmod(elements, math.prod(self.target[d] for d in theirs[1:]))
        return None if rest else (theirs[0], rows)

    def shape(self, other: Shape, cut_along: int | None = None) -> Shape | None:
        """The same view of another tensor of the op: one that is broadcast, reduced, or cut along one dim."""
        result: list[int] = []
        for ours, theirs in self.groups:
            sizes = [other[dim] for dim in ours]
            if cut_along is not None and cut_along in ours:
                end = self.offset(cut_along, other[cut_along])
                if end is None:
                    return None
                result += [end[1], *(self.target[dim] for dim in theirs[1:])]
            elif len(ours) == len(theirs) == 1:
                result += sizes
            elif sizes == [self.source[dim] for dim in ours]:
                result += [self.target[dim] for dim in theirs]
            elif math.prod(sizes) == 1:
                result += [1] * len(theirs)
            else:
                return None
        return tuple(result)

    def _group(self, dim: int) -> tuple[Dims, Dims]:
        return next(group for group in self.groups if dim in group[0])


def split_at(shape: Shape, cuts: Iterable[int]) -> Shape | None:
    """`shape` with dims split so that each cut is the product of some leading dims."""
    result: list[int] = []
    cuts, done = sorted(cuts), 1
    for size in shape:
        end = done * size
        for cut in (*(c for c in cuts if done < c < end), end):
            if cut % done:
                return None
            result.append(cut // done)
            done = cut
    return tuple(result)


def cuts_of(shape: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(shape, operator.mul))


def _unit_run(shape: Shape, start: int) -> list[int]:
    return list(itertools.takewhile(lambda dim: shape[dim] == 1, range(start, len(shape))))


def _pair_units(ours: list[int], theirs: list[int], keep: Collection[int]) -> list[tuple[Dims, Dims]]:
    paired = sorted(sorted(ours, key=lambda dim: dim not in keep)[: len(theirs)])
    spare = len(theirs) - len(paired)
    partner = dict(zip(paired, theirs[spare:]))
    added: list[tuple[Dims, Dims]] = [((), (dim,)) for dim in theirs[:spare]]
    return added + [((dim,), (partner[dim],) if dim in partner else ()) for dim in ours]
