"""Decompositions of the pools and the sampler that have no CPU kernel. A box is pooled one dim at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

_NEAREST, _CUBIC, _ZEROS, _REFLECTION = 1, 2, 0, 2  # Modes of `grid_sampler_3d`.


def adaptive_windows(size: int, count: int) -> list[tuple[int, int]]:
    """The start and length of each."""
    bounds = [(i * size // count, ((i + 1) * size + count - 1) // count) for i in range(count)]
    return [(start, end - start) for start, end in bounds]


def adaptive_avg_pool3d(x: Tensor, output_size: list[int]) -> Tensor:
    for dim, count in enumerate(output_size, x.dim() - 3):
        windows = adaptive_windows(x.shape[dim], count)
        x = torch.cat([x.narrow(dim, *window).mean(dim, keepdim=True) for window in windows], dim)
    return x


def _adaptive_max_pool(x: Tensor, output_size: list[int]) -> tuple[Tensor, Tensor]:
    """The last dim goes first, so that of equal values the earliest wins, as in eager."""
    first = x.dim() - len(output_size)
    positions = torch.arange(x.shape[first:].numel()).view(x.shape[first:]).expand(x.shape)
    for dim, count in reversed(list(enumerate(output_size, first))):
        windows = adaptive_windows(x.shape[dim], count)
        chosen = torch.cat([x.narrow(dim, *window).argmax(dim, keepdim=True) + window[0] for window in windows], dim)
        x, positions = x.gather(dim, chosen), positions.gather(dim, chosen)
    return x, positions


def _avg_pool3d(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if not (x.is_floating_point() or divisor_override):  # Each dim's mean would be truncated.
        window, ones = (kernel_size, stride, padding, ceil_mode, count_include_pad), torch.ones(x.shape)
        counts = (_avg_pool3d(ones, *window, 1) / _avg_pool3d(ones, *window)).round().long()
        return _avg_pool3d(x, *window, 1).div(counts, rounding_mode="trunc")
    windows = [(list(sizes) * 3)[:3] for sizes in (kernel_size, stride or kernel_size, padding)]
    for dim, (kernel, step, pad) in enumerate(zip(*windows), x.dim() - 3):
        lines = x.reshape(x.shape[:dim].numel(), x.shape[dim], -1)
        divisor = divisor_override and 1
        pooled = F.avg_pool2d(lines, (kernel, 1), (step, 1), (pad, 0), ceil_mode, count_include_pad, divisor)
        x = pooled.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :])
    return x.div(divisor_override or 1, rounding_mode=None if x.is_floating_point() else "trunc")


def _taps(grid: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """Along one dim, the positions that are read and their weights. One outside has no weight."""
    start, span = (0, size - 1) if align_corners else (-0.5, size)

    def padded(place: Tensor) -> Tensor:
        if padding == _REFLECTION and span:
            place = span - ((place - start).abs().fmod(2 * span) - span).abs() + start
        return place if padding == _ZEROS else place.clamp(0, size - 1)

    place = (grid + 1) * (span / 2) + start
    if mode == _CUBIC:
        taps = [(padded(at := place.floor() + step), _cubic((at - place).abs())) for step in (-1, 0, 1, 2)]
    elif mode == _NEAREST:
        taps = [(padded(place).round(), torch.ones_like(place))]
    else:
        below = (place := padded(place)).floor()
        taps = [(below, below + 1 - place), (below + 1, place - below)]
    return [(at.clamp(0, size - 1).long(), torch.where((at >= 0) & (at < size), weight, 0)) for at, weight in taps]


def _cubic(gap: Tensor) -> Tensor:
    """Keys' kernel, with PyTorch's parameter of -0.75."""
    return torch.where(gap <= 1, (1.25 * gap - 2.25) * gap * gap + 1, -0.75 * (gap - 1) * (gap - 2) * (gap - 2))


def _grid_sample3d(x: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool) -> Tensor:
    (batch, channels, *sizes), points = x.shape, grid.flatten(1, 3)[:, None]
    dims = [_taps(points[..., 2 - d], n, interpolation, padding, align_corners) for d, n in enumerate(sizes)]
    terms = (
        x.flatten(2).gather(2, ((i * sizes[1] + j) * sizes[2] + k).expand(batch, channels, -1)) * (a * b * c)
        for (i, a), (j, b), (k, c) in itertools.product(*dims)
    )
    return functools.reduce(torch.add, terms).view(batch, channels, *grid.shape[1:4])


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._adaptive_avg_pool3d.default: adaptive_avg_pool3d,
    aten.adaptive_max_pool2d.default: _adaptive_max_pool,
    aten.adaptive_max_pool3d.default: _adaptive_max_pool,
    aten.grid_sampler_3d.default: _grid_sample3d,
    aten.avg_pool3d.default: _avg_pool3d,
}
