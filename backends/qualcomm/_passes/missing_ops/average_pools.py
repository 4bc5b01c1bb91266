"""The average pools that HTP computes wrongly, as forms that it gets right."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from etnpu.backends.transforms.rewrite.emitter import arguments
from etnpu.backends.transforms.rewrite.rules import DialectEmitter, base_name, dtype_of

aten = torch.ops.aten


def has_inexact_window(node: Node) -> bool:
    """Whether an average pool has a divisor of its own, a window past the padding, or padding that HTP misplaces."""
    named, sizes = arguments(node), _pooled_sizes(node)
    kernel, padding = _window(node, "kernel_size"), _window(node, "padding")
    if len(kernel) == 3:
        is_plain = len(set(padding)) == 1 and not named["count_include_pad"]
    else:
        is_plain = len(kernel) == 2 and kernel[0] == kernel[1] <= min(sizes) and kernel[0] % 2 == 1
    return bool(named.get("divisor_override") or any(_overhang(node)) or (any(padding) and not is_plain))


def average_pool(node: Node, emit: DialectEmitter) -> Node | None:
    """Pads with zeros, averages whole windows, and corrects each window's divisor."""
    if not has_inexact_window(node):
        return None
    named, kernel, stride = arguments(node), _window(node, "kernel_size"), _window(node, "stride")
    sides = [(pad, pad + more) for pad, more in zip(_window(node, "padding"), _overhang(node))]
    widths = [width for side in reversed(sides) for width in side]
    ones = torch.ones(1, *_pooled_sizes(node), dtype=torch.float64)
    pool: Any = node.target
    correction = pool(**{**named, "self": ones}) / pool(aten.constant_pad_nd(ones, widths), kernel, stride)

    padded = emit(aten.pad.default, named["self"], widths) if any(widths) else named["self"]
    pooled = emit(pool, padded, kernel, stride) if len(kernel) == 3 else _convolve(emit, padded, kernel, stride)
    pooled = emit.reshape(pooled, list(node.meta["val"].shape))
    if torch.allclose(correction, torch.ones_like(correction)):
        return pooled
    factors = correction.to(dtype_of(node))
    return emit(
        aten.mul.Tensor, pooled, emit.constant(factors[None] if node.meta["val"].dim() > ones.dim() else factors)
    )


def _convolve(emit: DialectEmitter, source: Node, kernel: list[int], stride: list[int]) -> Node:
    """The windows' means by a depthwise convolution. HTP would fuse a pad and a pool into the form that is wrong."""
    channels, *sizes = source.meta["val"].shape[-len(kernel) - 1 :]
    batch = source.meta["val"].numel() // (channels * math.prod(sizes))
    sizes, kernel, stride = ([1, *values][-2:] for values in (sizes, kernel, stride))
    weight = emit.constant(torch.full((channels, 1, *kernel), 1 / math.prod(kernel), dtype=dtype_of(source)))
    image = emit.reshape(source, [batch, channels, *sizes])
    return emit(aten.conv2d.default, image, weight, None, stride, [0, 0], [1, 1], channels)


def per_dim(sizes: Any, rank: int) -> list[int]:
    return (([sizes] if isinstance(sizes, int) else list(sizes)) * rank)[:rank]


def _window(node: Node, name: str) -> list[int]:
    named = arguments(node)
    sizes = named["kernel_size"] if name == "stride" and not named[name] else named[name]
    return per_dim(sizes, len(_pooled_sizes(node)))


def _pooled_sizes(node: Node) -> list[int]:
    dims = int(base_name(node)[-2])  # as in avg_pool2d
    return list(arguments(node)["self"].meta["val"].shape[-dims:])


def _overhang(node: Node) -> list[int]:
    """How far the last window reaches past the padding, which `ceil_mode` allows."""
    sizes = _pooled_sizes(node)
    windows = zip(node.meta["val"].shape[-len(sizes) :], _window(node, "kernel_size"), _window(node, "stride"))
    ends = [(count - 1) * stride + kernel for count, kernel, stride in windows]
    return [max(0, end - size - 2 * pad) for end, size, pad in zip(ends, sizes, _window(node, "padding"))]
