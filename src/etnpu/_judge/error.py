"""The difference between two tensors, each taken as a whole."""

from __future__ import annotations

import math
from typing import Any

import torch

from etnpu.backends.transforms.precision.retype import SENTINEL
from etnpu.exir.graph.encoding import FP16_MAX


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
    saturated = (wanted.abs() >= SENTINEL) & (got * wanted.sign() >= FP16_MAX)  # HTP has no infinity.
    counted = ~(saturated | (got.isnan() & wanted.isnan()))
    if not counted.any():
        return 0.0
    difference = float((got - wanted)[counted].abs().max())
    if not math.isfinite(difference):
        return math.inf
    return max(difference - step, 0.0) / max(float(wanted[counted].abs().max()), scale, 1e-6)
