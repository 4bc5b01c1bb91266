"""A strided view as a plain value: which addresses of a storage it reads, and in which order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Shape = tuple[int, ...]
Dim = tuple[int, int]  # size, stride


@dataclass(frozen=True)
class View:
    size: Shape
    stride: Shape
    offset: int = 0

    @classmethod
    def contiguous(cls, size: Sequence[int]) -> View:
        return cls(tuple(size), tuple(math.prod(size[dim + 1 :]) for dim in range(len(size))))

    @classmethod
    def of_dims(cls, dims: Sequence[Dim], offset: int = 0) -> View:
        return cls(tuple(size for size, _ in dims), tuple(stride for _, stride in dims), offset)

    def __str__(self) -> str:
        return f"size {list(self.size)}, stride {list(self.stride)}, offset {self.offset}"

    @property
    def dims(self) -> list[Dim]:
        return list(zip(self.size, self.stride))

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    @property
    def extent(self) -> int:
        """The distance from the first address to just past the last."""
        return 1 + sum((size - 1) * stride for size, stride in self.dims) if self.numel else 0

    @property
    def memory_order(self) -> list[int]:
        """The dims from the widest stride to the narrowest. Of two with one stride, the longer is first."""
        return sorted(range(len(self.size)), key=lambda dim: (-self.stride[dim], -self.size[dim]))

    @property
    def moving_dims(self) -> list[int]:
        """The dims along which the address changes, in memory order."""
        return [dim for dim in self.memory_order if self.size[dim] > 1 and self.stride[dim]]

    @property
    def runs(self) -> list[Dim]:
        """The moving dims, with those that continue one another merged."""
        return merge_dims([(self.size[dim], self.stride[dim]) for dim in self.moving_dims])

    @property
    def packed(self) -> View:
        """The same addresses in memory order, in the fewest dims."""
        return View.of_dims(self.runs, self.offset)

    @property
    def is_dense(self) -> bool:
        """Whether it reads each address of its extent exactly once."""
        return self.numel <= 1 or self.runs == [(self.numel, 1)]

    @property
    def is_nested(self) -> bool:
        """Whether each step of a dim clears all the narrower dims, so that nothing interleaves or repeats."""
        runs = self.runs
        nested = all(View.of_dims(runs[at + 1 :]).extent <= stride for at, (_, stride) in enumerate(runs))
        return nested and self.packed.numel == self.numel

    def fits(self, storage_size: int) -> bool:
        forwards = self.offset >= 0 and all(stride >= 0 for stride in self.stride)
        return forwards and (not self.numel or self.offset + self.extent <= storage_size)

    def shifted(self, by: int) -> View:
        return View(self.size, self.stride, self.offset + by)

    def unfold(self, dim: int, size: int, step: int) -> View:
        if not self.size:
            return View((size,), (1,), self.offset)
        dims = self.dims
        length, stride = dims[dim]
        dims[dim] = ((length - size) // step + 1, stride * step)
        return View.of_dims([*dims, (size, stride)], self.offset)

    def addresses(self) -> np.ndarray:
        """One address for each element, in row-major order."""
        table = np.array([self.offset], dtype=np.int64)
        for size, stride in self.dims:
            table = np.add.outer(table, np.arange(size, dtype=np.int64) * stride).ravel()
        return table

    def repeats_an_address(self) -> bool:
        if not self.numel or self.is_nested:
            return False
        return self.numel > self.extent or int(self._marks(self.offset, self.extent).sum()) < self.numel

    def is_within(self, other: View) -> bool:
        """Whether `other` reads every address that this view reads."""
        if not self.numel:
            return True
        if not self.shifted(-other.offset).fits(other.extent):
            return False
        if self.relative_to(other.packed) is not None:
            return True
        ours, theirs = (view._marks(other.offset, other.extent) for view in (self, other))
        return not (ours & ~theirs).any()

    def relative_to(self, other: View) -> View | None:
        """This view over a contiguous copy of `other`, or None if a dim of it crosses between two of theirs."""
        radix = [other.dims[dim] for dim in other.moving_dims]
        weights = [View.contiguous(other.size).stride[dim] for dim in other.moving_dims]
        return self.shifted(-other.offset)._reweighted(radix, weights)

    def through(self, inner: View) -> View | None:
        """This view of a contiguous copy of `inner`, over the storage of `inner`. Its dims split where they must."""
        merged = View.of_dims(merge_dims(inner.dims))
        radix, dims = View.contiguous(merged.size).dims, []
        for size, stride in self.dims:
            for _, bound in radix:
                if stride < bound < size * stride and bound % stride == 0 and size * stride % bound == 0:
                    dims.append((size * stride // bound, bound))
                    size = bound // stride
            dims.append((size, stride))
        found = View.of_dims(dims, self.offset)._reweighted(radix, merged.stride)
        return found and found.shifted(inner.offset)

    def _reweighted(self, radix: Sequence[Dim], weights: Sequence[int]) -> View | None:
        """Writes each address in the digits of `radix`, and gives those new weights. None if a step would carry."""

        def digits(distance: int) -> list[int] | None:
            found = []
            for _, stride in radix:
                digit, distance = divmod(distance, stride)
                found.append(digit)
            return None if distance else found

        def pack(number: list[int]) -> int:
            return sum(digit * weight for digit, weight in zip(number, weights))

        start = digits(self.offset) if self.offset >= 0 else None
        if start is None:
            return None
        highest, strides = start, []
        for size, stride in self.dims:
            step = digits(stride if size > 1 else 0)
            if step is None:
                return None
            highest = [digit + (size - 1) * more for digit, more in zip(highest, step)]
            strides.append(pack(step))
        carries = any(digit >= size for digit, (size, _) in zip(highest, radix))
        return None if carries else View(self.size, tuple(strides), pack(start))

    def _marks(self, start: int, length: int) -> np.ndarray:
        marks = np.zeros(length, dtype=bool)
        runs = self.packed
        np.lib.stride_tricks.as_strided(marks[self.offset - start :], runs.size, runs.stride)[...] = True
        return marks


def merge_dims(dims: Sequence[Dim]) -> list[Dim]:
    """The same addresses in the same order, without unit dims, and with dims that continue one another joined."""
    merged: list[Dim] = []
    for size, stride in dims:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size != 1:
            merged.append((size, stride))
    return merged
