"""Observers that keep an attention mask's huge values out of a quantized range.

A softmax only needs a masked score to lie well below the others. So the range covers the ordinary values and a margin
under them, and the huge ones saturate at its end. A modest mask, such as Swin's -100, cannot be told from data by its
size. It is cut off where it lies so far under the peak of every row that the softmax cannot notice.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torchao.quantization.pt2e import MinMaxObserver, MovingAverageMinMaxObserver

from etnpu.backends.transforms.precision.masks import HUGE

GAP = 8.0  # The factor by which a mask must exceed every ordinary value.
LEAK = 3e-4  # The most probability that the masked scores of a row may take together.


@dataclass(eq=False)
class MaskedScores:
    """The observers of the tensors that add up to the inputs of some softmaxes."""

    row_length: int
    observers: list[Any] = field(default_factory=list)

    def is_masked(self) -> bool:
        """Whether a softmax met huge values that stand apart. If not, they are data, and every range is stock's."""
        largest = max(o.largest_ordinary * o.gain for o in self.observers)
        met = [o.smallest_huge * o.gain for o in self.observers if o.smallest_huge < math.inf]
        reached = any(o.feeds_softmax and o.smallest_huge < math.inf for o in self.observers)
        return reached and min(met) >= GAP * largest

    @property
    def margin(self) -> float:
        """How far under the peak of its row a score weighs nothing."""
        return math.log(self.row_length / LEAK)

    def depth(self, observer: Any) -> float:
        """How far beyond its ordinary values a tensor must reach. An addend must outweigh whatever is added later."""
        if observer.feeds_softmax:
            return self.margin
        return (self.margin + 2 * max(o.largest_ordinary * o.gain for o in self.observers)) / observer.gain


class _IgnoresMask:
    """`gain` is the factor by which the tensor is scaled on its way to the softmax."""

    min_val: torch.Tensor
    max_val: torch.Tensor

    def __init__(
        self,
        scores: MaskedScores,
        gain: float,
        feeds_softmax: bool,
        sees_rows: bool = False,
        may_hide: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.scores, self.gain, self.feeds_softmax, self.sees_rows = scores, gain, feeds_softmax, sees_rows
        self.lowest_row_peak = math.inf
        self.lowest, self.highest, self.smallest_huge = 0.0, 0.0, math.inf
        self.huge_signs: set[bool] = {False} if may_hide else set()
        scores.observers.append(self)

    @property
    def largest_ordinary(self) -> float:
        return max(-self.lowest, self.highest)

    def ordinary_extremes(self, x: torch.Tensor) -> tuple[float, float]:
        """Both reach at least to zero."""
        values = x.detach()
        low, high = map(float, values.aminmax())
        if max(-low, high) * self.gain >= HUGE:
            low, high = map(float, values.where(values.abs() * self.gain < HUGE, 0).aminmax())
        return min(low, 0), max(high, 0)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = x.detach().float()
        if not values.numel():
            return x
        if self.sees_rows:
            self.lowest_row_peak = min(self.lowest_row_peak, float(values.amax(-1).min()))
        ends = torch.stack(values.aminmax())
        low, high = self.ordinary_extremes(values)
        self.lowest, self.highest = min(self.lowest, low), max(self.highest, high)
        if signs := {end > 0 for end in ends.tolist() if abs(end) * self.gain >= HUGE}:
            sizes = F.threshold(values.abs(), HUGE / self.gain * (1 - 1e-6), math.inf)
            self.smallest_huge = min(self.smallest_huge, float(sizes.min()), 1e30)
            self.huge_signs |= signs
        super().forward(ends)  # type: ignore[misc]
        return x

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.huge_signs or not self.scores.is_masked():
            floor = self.lowest_row_peak - self.scores.margin
            if self.sees_rows and floor < self.max_val and 2 * (self.max_val - floor) <= self.max_val - self.min_val:
                return self._calculate_qparams(torch.tensor(floor), self.max_val)  # type: ignore[attr-defined]
            return super().calculate_qparams()  # type: ignore[misc]
        depth = self.scores.depth(self)
        low = self.lowest - depth * (False in self.huge_signs)
        high = self.highest + depth * (True in self.huge_signs)
        return self._calculate_qparams(torch.tensor(low), torch.tensor(high))  # type: ignore[attr-defined]


class MaskMinMaxObserver(_IgnoresMask, MinMaxObserver):
    pass


class MaskMovingAverageObserver(_IgnoresMask, MovingAverageMinMaxObserver):
    pass


MASK_OBSERVERS: dict[type, Any] = {
    MinMaxObserver: MaskMinMaxObserver,
    MovingAverageMinMaxObserver: MaskMovingAverageObserver,
}
