"""Finds the integer codes and scales of a weight that was quantized before, so that it is not rounded a second time."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from etnpu.backends.transforms.precision.formats import BLOCK_SCALE_STEPS, Format

_SLACK = 0.04  # Of a step. A checkpoint may have multiplied its codes in bfloat16.
_FEWEST_VALUES = 16  # So few could lie on a grid by chance.


class OnGrid(NamedTuple):
    weight: Tensor  # With the scales that the NPU can hold.
    steps: Tensor  # By row and block.
    bits: int


def grid_of(weight: Tensor, chosen: Format) -> OnGrid | None:
    """If each block of `chosen` is symmetric codes of its width times one scale."""
    bits, size = chosen.weight_bits or 16, chosen.block_size or weight[0].numel()
    if bits > 8 or size < _FEWEST_VALUES:
        return None
    blocks = weight.reshape(len(weight), -1, size)
    if not _may_be_on_a_grid(blocks[0], bits) or (steps := _steps(blocks, bits)) is None:
        return None
    codes, unit = (blocks / steps).round(), steps.amax(1, keepdim=True) / BLOCK_SCALE_STEPS
    steps = (steps / unit).round().clamp(min=1) * unit
    kept = torch.where(steps > unit, codes, (blocks / steps).round())  # A scale below the unit would grow.
    return OnGrid((kept.clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) * steps).view(weight.shape), steps[..., 0], bits)


def _may_be_on_a_grid(row: Tensor, bits: int) -> bool:
    """A quick test of one row's blocks with every code at once, which ordinary weights fail."""
    shares = row / row.abs().amax(1, keepdim=True).clamp(min=torch.finfo(row.dtype).tiny)
    codes = shares[..., : 4 * _FEWEST_VALUES] * torch.arange(1, 2 ** (bits - 1) + 1).view(-1, 1, 1)
    return bool(((codes - codes.round()).abs().amax(2) < _SLACK).any(0).all())


def _steps(blocks: Tensor, bits: int) -> Tensor | None:
    """Tries each code that a block's largest value may have."""
    rows, half = blocks.flatten(0, 1), 2 ** (bits - 1)
    peaks = rows.abs().amax(1, keepdim=True)
    steps, waiting = torch.full_like(peaks, 1e-12), peaks[:, 0].nonzero()[:, 0]
    for code in range(half, 0, -1):
        codes = rows[waiting] / peaks[waiting] * code
        fits = ((codes - codes.round()).abs().amax(1) < _SLACK) & (codes.amax(1) < half - 0.5)
        steps[waiting[fits]], waiting = peaks[waiting[fits]] / code, waiting[~fits]
    return None if len(waiting) else steps.view(len(blocks), -1, 1)


def impose(observer: Any, grid: OnGrid) -> None:
    """Has a calibrated observer of symmetric weights find this grid."""
    half = 2 ** (grid.bits - 1)
    if observer is not None and observer.max_val.numel() == grid.steps.numel():
        observer.quant_min, observer.quant_max = -half, half - 1
        observer.max_val = grid.steps.view(observer.max_val.shape) * (half - 0.5)
        observer.min_val = -observer.max_val
