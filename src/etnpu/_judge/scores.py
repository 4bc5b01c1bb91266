"""How close a quantized model's outputs are to the float model's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from etnpu._runner import is_real

Outputs = Sequence[Sequence[Any]]  # For each sample, the flat outputs.

_MOST_DECIBELS = 200.0
_SENTINEL = 1e30


def decibels(signal: float, noise: float) -> float:
    """Finite, so that JSON can hold it."""
    if not noise:
        return _MOST_DECIBELS
    ratio = signal / noise
    return max(-_MOST_DECIBELS, min(10 * math.log10(ratio), _MOST_DECIBELS)) if ratio > 0 else -_MOST_DECIBELS


def signal_and_noise(got: Tensor, want: Tensor, *, below: float = _SENTINEL) -> tuple[float, float]:
    """Sums of squares. Where `want` is a mask or not finite, nothing counts."""
    counts = want.abs() < below
    got, want = got[counts].double(), want[counts].double()
    return float(want.square().sum()), float((got - want).square().sum())


def sqnr(got: Iterable[Sequence[Any]], want: Outputs) -> float:
    """That of the worst float output, over all samples."""
    rows = [[signal_and_noise(a, b) if is_real(b) else (0, 0) for a, b in zip(*pair)] for pair in zip(got, want)]
    totals = [[sum(values) for values in zip(*column)] for column in zip(*rows)]
    return min((decibels(signal, noise) for signal, noise in totals if signal), default=_MOST_DECIBELS)


def powers(outputs: Outputs) -> list[float]:
    """Each output's sum of squares, averaged over the samples."""
    return [sum(signal_and_noise(y, y)[0] for y in column if is_real(y)) / len(outputs) for column in zip(*outputs)]
