"""What quantizing does to each tensor of a float graph, as the backend's own observers decide it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from torch import Tensor
from torch.fx import Node

from etnpu._quantize.graph import Place
from etnpu.backends.transforms.precision.formats import FLOAT, Format, format_of
from etnpu.exir.graph.encoding import FP16_MAX

_QUANTIZED = Format("")
_EXACT_STEPS = 2**20  # A bias has so many steps that its rounding does not count.


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """The values that an observer's codes stand for."""

    scale: Tensor
    zero_point: Tensor
    lowest: int
    highest: int
    axis: int

    def __call__(self, x: Tensor) -> Tensor:
        scale, zero_point, shape = self.scale, self.zero_point, x.shape
        if scale.numel() == 1:
            low, high = self.lowest - int(zero_point), self.highest - int(zero_point)
            return (x / float(scale)).round_().clamp_(low, high).mul_(float(scale))
        if scale.dim() == 1:
            sizes = [-1 if dim == self.axis else 1 for dim in range(x.dim())]
            scale, zero_point = scale.reshape(sizes), zero_point.reshape(sizes)
        else:
            x, scale, zero_point = x.reshape(scale.numel(), -1), scale.reshape(-1, 1), zero_point.reshape(-1, 1)
        codes = (x / scale).round_().add_(zero_point).clamp_(self.lowest, self.highest)
        return codes.sub_(zero_point).mul_(scale).reshape(shape)


class Encodings:
    """Those of a graph in which every op has the same activations' bits. Without observers, that is fp16."""

    def __init__(self, observers: dict[Place, Any] | None) -> None:
        self._observers, self.is_float = observers, observers is None
        self._grid = functools.cache(_grid)

    def of_result(self, node: Node, value: Tensor) -> Tensor:
        if self._observers is None:
            return value.clamp(-FP16_MAX, FP16_MAX).half().to(value.dtype)
        return self._round(self._observers.get((node.name, None)), value)

    def of_operand(self, node: Node, reader: Node, value: Tensor, *, is_rounded: bool = False) -> Tensor:
        """`value` as `reader` gets it. With `is_rounded`, it has been through `of_result`."""
        value = value if is_rounded else self.of_result(node, value)
        if self._observers is None:
            return value
        observer = self._observers.get((node.name, reader.name))
        return value if observer is self._observers.get((node.name, None)) else self._round(observer, value)

    def are_tied(self, node: Node, reader: Node) -> bool:
        """Whether the two cannot differ in format: their results share an encoding, or the ops are fused."""
        if self._observers is None:
            return False
        own, read = self._observers.get((node.name, None)), self._observers.get((node.name, reader.name))
        result = self._observers.get((reader.name, None))
        return own is result if own is not None else read is None and result is not None

    def bits(self, node: Node, reader: Node | None = None) -> int | None:
        """Those of a result, or of an operand as `reader` gets it. None is a float."""
        readers = [reader, None] if reader else [None, *node.users]
        found = ((self._observers or {}).get((node.name, each.name if each else None)) for each in readers)
        observer = next((each for each in found if each is not None), None)
        if observer is None or (reader is None and format_of(node, _QUANTIZED).scheme == FLOAT):
            return None
        return (observer.quant_max - observer.quant_min).bit_length()

    def _round(self, observer: Any, value: Tensor) -> Tensor:
        grid = None if observer is None else self._grid(observer)
        return value if grid is None else grid(value)


def _grid(observer: Any) -> Grid | None:
    lowest, highest = getattr(observer, "quant_min", None), getattr(observer, "quant_max", None)
    if lowest is None or highest is None or highest - lowest > _EXACT_STEPS:
        return None
    scale, zero_point = observer.calculate_qparams()
    return Grid(scale.detach().float(), zero_point.detach(), lowest, highest, getattr(observer, "ch_axis", None) or 0)
