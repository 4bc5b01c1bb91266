"""What a lowered model must reach, and the samples on which that is judged."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from etnpu._compat.private.torch import TreeSpec, tree_unflatten
from etnpu._errors import InputError
from etnpu._judge.demand import Demand, Metric
from etnpu._judge.scale import Scales
from etnpu._judge.scores import Outputs, largest_error, sqnr
from etnpu._runner import Inputs

Run = Callable[[Sequence[Inputs]], Iterable[Sequence[Any]]]

_MARGIN = 0.5  # dB, since the NPU rounds otherwise than the simulation.


@dataclasses.dataclass(frozen=True)
class Goal:
    samples: Sequence[Inputs]
    reference: Outputs
    scales: Scales
    structure: TreeSpec
    demand: Demand

    @property
    def most_noise(self) -> float:
        """As a share of the outputs' power."""
        return math.inf if self.demand.min_sqnr is None else 10 ** (-(self.demand.min_sqnr + _MARGIN) / 10)

    def is_met(self, outputs: Outputs, margin: float = 0) -> bool:
        demand = self.demand
        if demand.min_sqnr is not None and sqnr(outputs, self.reference, self.scales) < demand.min_sqnr + margin:
            return False
        if self._largest_error(outputs) * 10 ** (margin / 20) > demand.most_error(is_quantized=True):
            return False
        return demand.metric is None or self._measure(demand.metric, outputs) >= (demand.min_metric or 0)

    def is_met_with_margin(self, run: Run) -> bool:
        return self.is_met(list(run(self.samples)), _MARGIN)

    def reached(self, outputs: Outputs) -> str:
        """Such as `an SQNR of 18.2 dB, where 20 is wanted`."""
        parts, demand = [], self.demand
        if demand.min_sqnr is not None:
            reached = sqnr(outputs, self.reference, self.scales)
            parts.append(f"an SQNR of {reached:.1f} dB, where {demand.min_sqnr:g} is wanted")
        if demand.metric is not None:
            parts.append(
                f"a metric of {self._measure(demand.metric, outputs):.4g}, where {demand.min_metric:g} is wanted"
            )
        if (error := self._largest_error(outputs)) > (most := demand.most_error(is_quantized=True)):
            parts.append(f"an error of {error:.0%}, where {most:.0%} is allowed")
        return ", and ".join(parts)

    def _largest_error(self, outputs: Outputs) -> float:
        return largest_error(outputs, self.reference, self.scales, bits=8)

    def _measure(self, metric: Metric, outputs: Outputs) -> float:
        got, want = (
            [tree_unflatten(list(each), self.structure) for each in side] for side in (outputs, self.reference)
        )
        value = metric(got, want)
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"`metric` must return one number, and returned a {type(value).__name__}.") from None
