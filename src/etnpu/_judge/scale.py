"""The size against which each value of an output is judged."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etnpu._judge.error import relative_error
from etnpu._runner import is_real
from etnpu.backends.transforms.precision.mask_observer import GAP
from etnpu.backends.transforms.precision.masks import HUGE
from etnpu.backends.transforms.precision.retype import SENTINEL
from etnpu.exir.graph.encoding import FP16_MAX

_TINY = 1e-6
_PART_WIDTH = 8.0  # Values whose sizes are within this factor count as one part for the SQNR.


@dataclasses.dataclass(frozen=True, eq=False)
class Scale:
    """Its tensors broadcast to the output."""

    sizes: Tensor
    spans: Tensor  # The range that a value's codes cover whatever the samples, as a sigmoid's do. Otherwise 0.
    has_masks: bool = False

    def error(self, got: Any, wanted: Any, bits: int | None = None) -> float:
        """The largest, as a share of its part's size. `bits` is the width of a quantized program's activations."""
        if not (is_real(wanted) and isinstance(got, Tensor) and got.shape == wanted.shape):
            return relative_error(got, wanted, scale=float(self.sizes.max()))
        return float(self.errors(got, wanted, bits).max())

    def errors(self, got: Tensor, wanted: Tensor, bits: int | None = None) -> Tensor:
        """A mask only has to stay far beyond the other values."""
        got, wanted = got.double(), wanted.double()
        far = (GAP * self.sizes).clamp(HUGE, FP16_MAX).where(self.masks(wanted), math.inf)
        difference = (got.clamp(-far, far) - (wanted := wanted.clamp(-far, far))).abs()
        difference = (difference - self.spans * 2.0**-bits).clamp(min=0) if bits else difference
        errors = difference / wanted.abs().maximum(self.sizes).clamp(min=_TINY)
        return errors.masked_fill(got.isnan() & wanted.isnan(), 0).nan_to_num(math.inf, math.inf)

    def masks(self, wanted: Tensor) -> Tensor:
        sizes = wanted.abs().float()
        return (sizes >= SENTINEL) | (sizes > GAP * self.sizes if self.has_masks else False)

    @functools.cached_property
    def parts(self) -> Tensor:
        """The number of each value's part. The loudest is 0."""
        ratios = self.sizes.max().clamp(min=_TINY) / self.sizes.clamp(min=_TINY)
        return (ratios.log() / math.log(_PART_WIDTH)).long().clamp(min=0)

    def signal_and_noise(self, got: Tensor, wanted: Tensor) -> Tensor:
        """Sums of squares, as [2, parts]. A quiet part that is mostly zeros is not held to more than its size."""
        if not (self.has_masks or self.parts.any()) and wanted.numel() and wanted.abs().max() < SENTINEL:
            values, errors = wanted.double().flatten(), (got.double() - wanted).flatten()
            return torch.stack([values @ values, errors @ errors]).view(2, 1)  # The usual case, in a fifth of the time.
        counts = ~(self.masks(wanted) | wanted.isnan())
        wanted, least = wanted.double(), (self.sizes / (2 * _PART_WIDTH)).where(self.parts > 0, 0)
        squares = torch.stack([wanted.abs().maximum(least), got.double() - wanted]).square().where(counts, 0)
        sums = torch.zeros(2, int(self.parts.max()) + 1, dtype=torch.float64)
        return sums.index_add_(1, self.parts.expand_as(wanted).flatten(), squares.reshape(2, -1))


WHOLE = Scale(torch.zeros((), dtype=torch.float64), torch.zeros(()))  # For an SQNR of all of a tensor.
Scales = Sequence[Scale | None]  # by output. None is not judged.
