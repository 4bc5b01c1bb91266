"""The observer of an encoding that several tensors share."""

from __future__ import annotations

import math
from typing import Any

import torch
from torchao.quantization.pt2e import MinMaxObserver


class CoveringObserver(MinMaxObserver):
    """Covers every finite value that it sees, where a moving average would follow the first tensor.

    An infinity gets a finite stand-in at that end of the range, far enough from the other values that a
    softmax ignores it. The stand-in is passed on, so that later observers calibrate on what HTP will hold.

    `exact_integers` rounds the scale up to a power of two, so that adding up ones accumulates no error.
    """

    min_val: torch.Tensor
    max_val: torch.Tensor

    def __init__(self, *args: Any, exact_integers: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.exact_integers = exact_integers
        # For the lower end and the upper end. A margin is 0 until an infinity is seen there.
        self.register_buffer("finite_range", torch.tensor([math.inf, -math.inf]))
        self.register_buffer("margins", torch.zeros(2))

    def forward(self, x_orig: torch.Tensor) -> torch.Tensor:
        if x_orig.numel() == 0:
            return x_orig
        x = x_orig.detach().float()
        # Views of a result share this observer, and show it its own stand-ins.
        ends = [(x == infinity) | ((x == end) & (margin > 0)) for infinity, end, margin in self._ends()]
        finite = x[x.isfinite() & ~ends[0] & ~ends[1]]
        if finite.numel():
            low, high = self.finite_range
            self.finite_range.copy_(torch.stack([low.minimum(finite.min()), high.maximum(finite.max())]))
        # All the masked entries of a row together must weigh less than one step of the softmax's output.
        negligible = math.log((self.quant_max - self.quant_min) * max(x.shape, default=1))
        self.margins.copy_(self.margins.maximum(torch.stack([end.any() for end in ends]) * negligible))
        low, high = (end for _, end, _ in self._ends())
        self.min_val, self.max_val = self.min_val.minimum(low), self.max_val.maximum(high)
        if not finite.numel() or not self.margins.any():
            return x_orig
        return x_orig.masked_fill(ends[0], low).masked_fill(ends[1], high)

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        scale, zero_point = super().calculate_qparams()
        if self.exact_integers:
            scale = scale.log2().ceil().exp2()  # With the same zero point, this only widens the range.
        return scale, zero_point

    def _ends(self) -> list[tuple[float, torch.Tensor, torch.Tensor]]:
        """For each end: its infinity, its value with the margin, and the margin."""
        low, high = self.finite_range.nan_to_num(0, 0, 0)
        # At least the width of the range, in case the logits are scaled down before the softmax.
        below, above = torch.where(self.margins > 0, self.margins.maximum(high - low), 0)
        return [(-math.inf, low - below, below), (math.inf, high + above, above)]
