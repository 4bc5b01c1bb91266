"""The accuracy that a user has asked for. Needs no torch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

Metric = Callable[[list[Any], list[Any]], float]  # Of the result's and the float outputs, by sample. Higher is better.

FLOAT_TOLERANCE, QUANTIZED_TOLERANCE = 0.02, 0.1
_CREST = 3  # How many times the usual error the largest may be, each as a share of the signal.


@dataclasses.dataclass(frozen=True)
class Demand:
    tolerance: float | None = None
    min_sqnr: float | None = None
    metric: Metric | None = None
    min_metric: float | None = None

    @property
    def has_target(self) -> bool:
        return self.min_sqnr is not None or self.metric is not None

    def most_error(self, *, is_quantized: bool) -> float:
        """It follows from what was asked, and never from what was reached."""
        default = QUANTIZED_TOLERANCE if is_quantized else FLOAT_TOLERANCE
        if self.tolerance is not None:
            return self.tolerance
        if self.min_sqnr is not None:
            return max(default, _CREST * 10 ** (-self.min_sqnr / 20))
        return math.inf if self.metric else default
