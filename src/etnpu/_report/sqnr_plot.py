"""Places the SQNR of each tensor in a picture, in the order in which the model computes them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from etnpu._report.records import Quantization, QuantizedOp

WIDTH, HEIGHT = 1040, 220
_LOWEST, _HIGHEST = -10, 70  # dB. Anything beyond is drawn at the edge.
_TICK = 10
_MOST_LABELS = 8


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    op: QuantizedOp


@dataclass(frozen=True)
class Plot:
    points: list[Point]
    ticks: list[tuple[float, int]]  # Each with its height and its decibels.
    labels: list[Point]  # A few, spread evenly, whose names stand under the axis.


def plot(quantization: Quantization) -> Plot | None:
    """Exact tensors, such as masks, are left out."""
    values = [(op, max(op.sqnr, _LOWEST)) for op in quantization.ops if op.sqnr is not None and op.sqnr < 2 * _HIGHEST]
    if not values:
        return None
    top = min(math.floor(max(value for _, value in values) / _TICK + 1) * _TICK, _HIGHEST)
    bottom = min(math.floor(min(value for _, value in values) / _TICK) * _TICK, top - _TICK)

    def height(value: float) -> float:
        return round(HEIGHT * (top - min(value, top)) / (top - bottom), 1)

    points = [Point(round(WIDTH * (at + 0.5) / len(values), 1), height(v), op) for at, (op, v) in enumerate(values)]
    step = math.ceil(len(points) / _MOST_LABELS)
    return Plot(points, [(height(each), each) for each in range(bottom, top + 1, _TICK)], points[step // 2 :: step])
