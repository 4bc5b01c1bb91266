"""The affine map between a tensor's real values and its quantized codes."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Encoding:
    scale: float
    zero_point: int
    lowest: int
    highest: int

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return (codes.to(torch.float32) - self.zero_point) * self.scale

    def round(self, values: torch.Tensor) -> torch.Tensor:
        """The nearest values that have a code."""
        codes = (torch.round(values / self.scale) + self.zero_point).clamp(self.lowest, self.highest)
        return self.decode(codes).to(values.dtype)
