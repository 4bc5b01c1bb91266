"""How close a model's outputs are to the float model's, over all samples."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from etnpu._judge.scale import WHOLE, Scale, Scales
from etnpu._runner import is_real

Outputs = Sequence[Sequence[Any]]  # For each sample, the flat outputs.
Weigh = Callable[[Tensor], Tensor]

_MOST_DECIBELS = 200.0


def decibels(signal: float, noise: float) -> float:
    """Finite, so that JSON can hold it."""
    if not noise:
        return _MOST_DECIBELS
    ratio = signal / noise
    return max(-_MOST_DECIBELS, min(10 * math.log10(ratio), _MOST_DECIBELS)) if ratio > 0 else -_MOST_DECIBELS


def sqnr(got: Iterable[Sequence[Any]], want: Outputs, scales: Scales | None = None) -> float:
    """That of the worst part of any float output, over all samples. Without `scales`, each output is one part."""
    sums = (each for each in _sums(got, want, scales) if each is not None)
    ratios = (decibels(signal, noise) for each in sums for signal, noise in each.T.tolist() if signal)
    return min(ratios, default=_MOST_DECIBELS)


def largest_error(got: Iterable[Sequence[Any]], want: Outputs, scales: Scales, bits: int | None = None) -> float:
    """Of any float output."""
    triples = (triple for pair in zip(got, want) for triple in zip(scales, *pair))
    return max((scale.error(a, b, bits) for scale, a, b in triples if scale and is_real(b)), default=0.0)


def noise_weights(want: Outputs, scales: Scales) -> list[Weigh | None]:
    """For each output, what gives the factors by which its errors are to be taken as shares of their part's signal."""

    def weigh(scale: Scale, sums: Tensor, value: Tensor) -> Tensor:
        factors = (sums[0] / len(want)).rsqrt().nan_to_num(0, 0, 0)[scale.parts].to(value.dtype)
        return factors.where(~scale.masks(value.detach()), 0)

    pairs = zip(scales, _sums(want, want, scales))
    return [
        functools.partial(weigh, scale, sums) if scale and sums is not None and sums[0].any() else None
        for scale, sums in pairs
    ]


def _sums(got: Iterable[Sequence[Any]], want: Outputs, scales: Scales | None) -> list[Tensor | None]:
    totals: dict[int, Any] = {}
    for pair in zip(got, want):
        for at, (scale, a, b) in enumerate(zip(scales or itertools.repeat(WHOLE), *pair)):
            if scale and is_real(b) and isinstance(a, Tensor) and a.shape == b.shape:
                totals[at] = totals.get(at, 0) + scale.signal_and_noise(a, b)
    return [totals.get(at) for at in range(len(want[0]) if want else 0)]
