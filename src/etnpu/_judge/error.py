"""The one measure of difference that verification uses."""

from __future__ import annotations

import math
from typing import Any

import torch

from etnpu.exir.graph.encoding import FP16_MAX

_AS_GOOD_AS_INFINITE = 1e30  # Masks are filled with the lowest float32 as often as with -inf.


def relative_error(got: Any, wanted: Any, *, step: float = 0.0, scale: float = 0.0) -> float:
    """The largest difference, less `step`, as a share of the largest finite value that was wanted, or of `scale`.

    Integers have no near miss, so any difference counts as 1. A wrong shape, NaN or infinity counts as infinite.
    """
    if got is None or wanted is None or isinstance(wanted, str):
        return 0.0 if got == wanted else math.inf
    got, wanted = torch.as_tensor(got), torch.as_tensor(wanted)
    if got.shape != wanted.shape or got.is_complex() != wanted.is_complex():
        return math.inf
    if wanted.is_complex():
        got, wanted = torch.view_as_real(got.resolve_conj()), torch.view_as_real(wanted.resolve_conj())
    if not wanted.is_floating_point():
        return float(not torch.equal(got.long(), wanted.long()))

    got, wanted = got.double(), wanted.double()
    saturated = (wanted.abs() >= _AS_GOOD_AS_INFINITE) & (got * wanted.sign() >= FP16_MAX)  # HTP has no infinity.
    counted = ~(saturated | (got.isnan() & wanted.isnan()))
    if not counted.any():
        return 0.0
    difference = float((got - wanted)[counted].abs().max())
    if not math.isfinite(difference):
        return math.inf
    return max(difference - step, 0.0) / max(float(wanted[counted].abs().max()), scale, 1e-6)


def peak(values: Any) -> float:
    """The largest magnitude, masks and NaN apart."""
    if not isinstance(values, torch.Tensor) or not values.is_floating_point() or not values.numel():
        return 0.0
    return float(values.abs().where(values.abs().double() < _AS_GOOD_AS_INFINITE, 0).max())
