"""Where a pool's windows lie, and its average as a convolution."""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, dtype_of, per_dim, shape_of

aten = torch.ops.aten

UNIT_WINDOW = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}


def pooled_sizes(pool: Op) -> list[int]:
    dims = int(pool.name.partition("pool")[2][0])  # as in avg_pool2d
    return pool.source.shape[-dims:]


def window_of(pool: Op, name: str) -> list[int]:
    return per_dim(pool["kernel_size"] if name == "stride" and not pool[name] else pool[name], len(pooled_sizes(pool)))


def overhang(pool: Op) -> list[int]:
    """How far the last window reaches past the padding, which `ceil_mode` allows."""
    sizes, kernel = pooled_sizes(pool), window_of(pool, "kernel_size")
    dilation = window_of(pool, "dilation") if "dilation" in pool else [1] * len(sizes)
    windows = zip(pool.shape[-len(sizes) :], kernel, window_of(pool, "stride"), dilation)
    ends = [(count - 1) * stride + (size - 1) * step + 1 for count, size, stride, step in windows]
    return [max(0, end - size - 2 * pad) for end, size, pad in zip(ends, sizes, window_of(pool, "padding"))]


def is_padded(pool: Op) -> bool:
    return any(window_of(pool, "padding") + overhang(pool))


def is_split_by_htp(tile: list[int]) -> bool:
    """Of windows side by side, whether HTP first pools each 2 by 2, as an op of its own."""
    return bool(tile) and all(size > 2 and size % 2 == 0 for size in tile)


def average_by_convolution(op: Op, build: Builder) -> Node:
    """Any average pool in 1-d or 2-d, as a pad, a depthwise convolution, and a scale for the edges."""
    kernel, stride = window_of(op, "kernel_size"), window_of(op, "stride")
    sides = [(pad, pad + more) for pad, more in zip(window_of(op, "padding"), overhang(op))]
    widths = [width for side in reversed(sides) for width in side]
    ones = torch.ones(1, *pooled_sizes(op), dtype=torch.float64)
    correction = op.aten(**{**op.arguments, "self": ones}) / op.aten(aten.constant_pad_nd(ones, widths), kernel, stride)

    padded = build(aten.pad.default, op["self"], widths) if any(widths) else op["self"]
    pooled = build.reshape(_convolve(build, padded, kernel, stride), op.shape)
    if torch.allclose(correction, torch.ones_like(correction)):
        return pooled
    factors = correction.to(op.dtype)
    return build(aten.mul.Tensor, pooled, build.constant(factors[None] if op.rank > ones.dim() else factors))


def _convolve(build: Builder, source: Node, kernel: list[int], stride: list[int]) -> Node:
    """The windows' means by a depthwise convolution. HTP would fuse a pad and a pool into the form that is wrong."""
    channels, *sizes = shape_of(source)[-len(kernel) - 1 :]
    batch = math.prod(shape_of(source)[: -len(kernel) - 1])
    sizes, kernel, stride = ([1, *values][-2:] for values in (sizes, kernel, stride))
    weight = build.constant(torch.full((channels, 1, *kernel), 1 / math.prod(kernel), dtype=dtype_of(source)))
    image = build.reshape(source, [batch, channels, *sizes])
    return build(aten.conv2d.default, image, weight, None, stride, [0, 0], [1, 1], channels)
