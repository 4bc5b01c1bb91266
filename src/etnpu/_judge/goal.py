"""What a quantized model must reach, and the samples on which that is judged."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from etnpu._compat.private.torch import TreeSpec, tree_unflatten
from etnpu._errors import InputError
from etnpu._judge.scores import Outputs, sqnr
from etnpu._runner import Inputs

Metric = Callable[[list[Any], list[Any]], float]  # Of the quantized and the float outputs, by sample. Higher is better.
Run = Callable[[Sequence[Inputs]], Iterable[Sequence[Any]]]

_MARGIN = 0.5  # dB, since the NPU rounds otherwise than the simulation.


@dataclasses.dataclass(frozen=True)
class Goal:
    samples: Sequence[Inputs]
    reference: Outputs
    structure: TreeSpec
    min_sqnr: float | None
    metric: Metric | None = None
    min_metric: float = -math.inf

    @property
    def most_noise(self) -> float:
        """As a share of the outputs' power."""
        return math.inf if self.min_sqnr is None else 10 ** (-(self.min_sqnr + _MARGIN) / 10)

    def is_met(self, outputs: Outputs, margin: float = 0) -> bool:
        if self.min_sqnr is not None and sqnr(outputs, self.reference) < self.min_sqnr + margin:
            return False
        return self.metric is None or self._measure(self.metric, outputs) >= self.min_metric

    def is_met_with_margin(self, run: Run) -> bool:
        return self.is_met(list(run(self.samples)), _MARGIN)

    def reached(self, outputs: Outputs) -> str:
        """Such as `an SQNR of 18.2 dB, where 20 is wanted`."""
        parts = []
        if self.min_sqnr is not None:
            parts.append(f"an SQNR of {sqnr(outputs, self.reference):.1f} dB, where {self.min_sqnr:g} is wanted")
        if self.metric is not None:
            parts.append(f"a metric of {self._measure(self.metric, outputs):.4g}, where {self.min_metric:g} is wanted")
        return ", and ".join(parts)

    def _measure(self, metric: Metric, outputs: Outputs) -> float:
        got, want = (
            [tree_unflatten(list(each), self.structure) for each in side] for side in (outputs, self.reference)
        )
        value = metric(got, want)
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"`metric` must return one number, and returned a {type(value).__name__}.") from None
