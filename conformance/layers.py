"""The lines of an image network, at sizes where a compiler tiles, splits windows and fuses pads."""

from __future__ import annotations

from collections.abc import Callable

import torch

from conformance import statements
from conformance.statements import Draft

_SIDES = {1: (16, 33, 64, 100), 2: (8, 9, 12, 14, 16, 20, 24, 28, 31), 3: (6, 8, 9, 12)}
_KERNELS = 1, 2, 2, 3, 3, 3, 4, 5, 6, 7, 8, 9, 11
_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def image_shape(d: Draft) -> tuple[int, ...]:
    spatial = d.one(1, 2, 2, 2, 2, 3)
    channels = d.one(1, 3, 4, 8, *(16, 32, 33, 64) * (spatial < 3))
    return d.one(1, 1, 1, 2), channels, *_per_dim(d, spatial, *_SIDES[spatial])


def _per_dim(d: Draft, count: int, *sizes: int) -> list[int]:
    return [d.one(*sizes)] * count if d.rng.random() < 0.7 else [d.one(*sizes) for _ in range(count)]


def _image(d: Draft) -> tuple[str, torch.Tensor, int]:
    name, x = d.pick(lambda x: x.is_floating_point() and x.numel() and 3 <= x.dim() <= 5)
    return name, x, x.dim() - 2


def _window(d: Draft, spatial: int) -> tuple[list[int], list[int], list[int]]:
    """A kernel, a stride and a padding."""
    kernel = _per_dim(d, spatial, *(size for size in _KERNELS if spatial < 3 or size < 5))
    stride = d.one(kernel, _per_dim(d, spatial, 1, 1, 2, 2, 3, 4))
    halves = [size // 2 for size in kernel]
    return kernel, stride, d.one([0] * spatial, [0] * spatial, halves, [d.rng.randint(0, half) for half in halves])


def pad(d: Draft) -> str:
    a, _, spatial = _image(d)
    amounts = _per_dim(d, 2 * spatial, 0, 1, 1, 2, 3)
    how = d.one("value=0", "value=0", "value=1", "value=-2", "mode='reflect'", "mode='replicate'")
    return d.let(f"F.pad({a}, {amounts}, {how})")


def pool(d: Draft) -> str:
    a, _, spatial = _image(d)
    window = f"{', '.join(map(str, _window(d, spatial)))}, ceil_mode={d.rng.random() < 0.2}"
    return d.let(
        f"F.max_pool{spatial}d({a}, {window})",
        *(f"F.avg_pool{spatial}d({a}, {window}, count_include_pad={counts})" for counts in (True, False)),
        f"F.adaptive_{d.one('avg', 'avg', 'max')}_pool{spatial}d({a}, {_per_dim(d, spatial, 1, 2, 3, 4, 7)})",
    )


def convolution(d: Draft) -> str:
    a, x, spatial = _image(d)
    kernel, stride, padding = d.one(_window(d, spatial), ([3] * spatial, [1] * spatial, [1] * spatial))
    channels = x.shape[1]
    groups, dilation = d.one(1, 1, channels, 2 - channels % 2), _per_dim(d, spatial, 1, 1, 1, 1, 2, 3)
    name = d.one("conv", "conv", "conv", "conv_transpose")
    weights = f"{d.weight(channels, channels // groups, *kernel)}, {d.weight(channels)}"
    return d.let(f"F.{name}{spatial}d({a}, {weights}, {stride}, {padding}, groups={groups}, dilation={dilation})")


def resize(d: Draft) -> str:
    a, _, spatial = _image(d)
    size = d.one(f"scale_factor={d.one(0.25, 0.5, 1.5, 2, 2, 3, 4)}", f"size={_per_dim(d, spatial, 5, 8, 16, 17, 32)}")
    smooth = f"{d.one(_LINEAR[spatial], _LINEAR[spatial], 'bicubic')!r}, align_corners={d.one(False, True)}"
    return d.let(f"F.interpolate({a}, {size}, mode={d.one(smooth, smooth, repr('nearest'), repr('area'))})")


LAYERS: dict[Callable[[Draft], str], float] = {
    pad: 4,
    pool: 6,
    convolution: 8,
    resize: 2,
    statements.activation: 2,
    statements.binary: 3,
    statements.norm: 2,
    statements.reduction: 2,
    statements.join: 1,
    statements.part: 1,
}
