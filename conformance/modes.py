"""The number formats that cases run in, and how much each may round."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Mode:
    name: str
    dtype: torch.dtype  # of the samples
    tolerance: float  # of an output's largest value. Integers must be exact
    step: float  # between neighbouring values, as a share of a quantized tensor's range or of a float's own size
    is_quantized: bool = False

    def nudged(self, x: torch.Tensor, direction: torch.Tensor, step: float | None = None) -> torch.Tensor:
        """`x` as rounding might leave it, for a `direction` from -1 to 1."""
        if not x.is_floating_point() or not x.numel():
            return x.clone()
        return x + self._size(x) * (step or self.step) * direction

    def rounded(self, x: torch.Tensor, step: float | None = None) -> torch.Tensor:
        """`x` on a grid twice as coarse as the mode's own, which zero is on."""
        if not x.is_floating_point() or not x.numel() or not x.any():
            return x.clone()
        gap = 2 * (step or self.step) * (self._size(x) if self.is_quantized else 2 ** x.frexp().exponent.float())
        return (x / gap).round() * gap

    def _size(self, x: torch.Tensor) -> torch.Tensor:
        return x.max().clamp(min=0) - x.min().clamp(max=0) if self.is_quantized else x.abs()


MODES = {
    mode.name: mode
    for mode in (
        Mode("fp32", torch.float32, 1e-3, 2**-20),
        Mode("fp16", torch.float32, 0.02, 2**-10),
        Mode("16a8w", torch.float32, 0.03, 2**-16, is_quantized=True),
        Mode("8a8w", torch.float32, 0.1, 2**-8, is_quantized=True),
        Mode("int64", torch.int64, 0.02, 2**-10),
        Mode("int32", torch.int32, 0.02, 2**-10),
        Mode("bool", torch.bool, 0.02, 2**-10),
    )
}
