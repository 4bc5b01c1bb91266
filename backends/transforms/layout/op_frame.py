"""An op as a plain value, and what becomes of it when a permute or a view crosses it."""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

from etnpu.backends.transforms.layout.dim_maps import Dims, PermuteMap, Shape, ViewMap
from etnpu.backends.transforms.layout.rearrangement import CACHE_SIZE, Rearrangement, with_units_like


class Kind(enum.Enum):
    """What an op asks of a view that crosses it. Every permute can cross."""

    EXACT = "each dim it acts on stays one dim"
    REDUCE = "the dims it reduces may merge with each other"
    CUT = "the dim it cuts or joins may split or merge, if every cut still falls between rows"


class Frame(NamedTuple):
    """The shapes of an op's ports, operands first and then results, all padded to one rank."""

    kind: Kind
    shapes: tuple[Shape, ...]
    dims: Dims = ()
    start: int = 0  # Of a slice.
    keepdim: bool = True
    operands: int = 1

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    def port_shape(self, port: int) -> Shape:
        if self.keepdim or port < self.operands:
            return self.shapes[port]
        return tuple(size for dim, size in enumerate(self.shapes[port]) if dim not in self.dims)

    def permuted(self, permute: PermuteMap) -> Frame:
        return self._replace(shapes=tuple(map(permute.shape, self.shapes)), dims=permute.dims(self.dims))

    def viewed(self, port: int, shape: Shape) -> Frame | None:
        """The same op with one port viewed as `shape`, and the others to match."""
        if shape == self.shapes[port]:
            return self
        used = {dim for other in self.shapes for dim, size in enumerate(other) if size != 1} | set(self.dims)
        view = ViewMap.between(self.shapes[port], shape, keep=used)
        cut_along = self.dims[0] if self.kind is Kind.CUT else None
        shapes = tuple(s for other in self.shapes if (s := view.shape(other, cut_along)))
        if len(shapes) < len(self.shapes):
            return None
        if cut_along is not None:
            cut = view.offset(cut_along, self.start)
            return self._replace(shapes=shapes, dims=cut[:1], start=cut[1]) if cut else None
        if self.kind is Kind.REDUCE:
            reduced = view.dims(self.dims)
            fits = reduced is not None and len(reduced) <= len(self.dims)  # TOSA reduces one dim at a time.
            return self._replace(shapes=shapes, dims=reduced or ()) if fits else None
        dims = tuple(new for dim in self.dims if (new := view.dim(dim)) is not None)
        return self._replace(shapes=shapes, dims=dims) if len(dims) == len(self.dims) else None


class Move(NamedTuple):
    """An op's new frame, and for each port the way from its old contents to its new ones."""

    frame: Frame
    ports: tuple[Rearrangement, ...]


@functools.lru_cache(CACHE_SIZE)
def transposed_to(frame: Frame, shapes: tuple[Shape, ...], port: int, wanted: Rearrangement) -> Move | None:
    """The move that gives one port the memory order of `wanted`. `shapes` are the ports' own, unpadded."""
    shape = frame.shapes[port]
    if len(wanted.stages) > 1:
        return None
    if wanted.stages:
        swapped = wanted.stages[0].on(shape, like=wanted.target)
    else:
        swapped = shape, with_units_like(shape, tuple(range(frame.rank)), wanted.target)
    if swapped is None or (split := frame.viewed(port, swapped[0])) is None:
        return None
    moved, order = split.permuted(swapped[1]), swapped[1].order
    if moved == frame and order == tuple(range(frame.rank)):
        return Move(frame, tuple(Rearrangement.view(own, own) for own in shapes))
    stages = (Rearrangement.permute(before, order).stages for before in split.shapes)
    return Move(moved, tuple(Rearrangement(shapes[i], s, moved.port_shape(i)) for i, s in enumerate(stages)))


@functools.lru_cache(CACHE_SIZE)
def viewed_to(frame: Frame, shapes: tuple[Shape, ...], port: int, wanted: Rearrangement) -> Move | None:
    """The move that gives one port the shape of `wanted`, which must move no element."""
    if wanted.is_identity:
        return Move(frame, tuple(Rearrangement.view(own, own) for own in shapes))
    if wanted.stages or (moved := frame.viewed(port, wanted.target)) is None:
        return None
    return Move(moved, tuple(Rearrangement.view(own, moved.port_shape(i)) for i, own in enumerate(shapes)))
