"""Average pools, in the forms that HTP computes wrongly."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule
from etnpu.backends.transforms.ops.frames import from_rows, rows
from etnpu.backends.transforms.ops.pool_windows import (
    is_padded,
    is_split_by_htp,
    overhang,
    pooled_sizes,
    window_of,
)
from etnpu.backends.transforms.rewrite.rule import Stage, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, dtype_of, is_static, shape_of

aten = torch.ops.aten

NARROWEST_WRONG_WINDOW = 7


def _has_inexact_window(pool: Op) -> bool:
    """Whether an average pool has a divisor of its own, a window past the padding, or padding that HTP misplaces."""
    kernel, padding = window_of(pool, "kernel_size"), window_of(pool, "padding")
    if len(kernel) == 3:
        is_plain = len(set(padding)) == 1 and not pool["count_include_pad"]
    else:
        is_plain = len(kernel) == 2 and kernel[0] == kernel[1] <= min(pooled_sizes(pool)) and kernel[0] % 2 == 1
        is_plain &= kernel != (stride := window_of(pool, "stride"))
        is_plain &= pool["count_include_pad"] or max(stride) == 1 or kernel[0] == 3
    return bool(pool.get("divisor_override") or any(overhang(pool)) or (any(padding) and not is_plain))


def _average_pools(x: Tensor) -> list[Tensor]:
    return [
        F.avg_pool1d(x[0], 3, 1, 1),
        F.avg_pool2d(x, (3, 5), 1, (1, 2)),
        F.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, 3, 2, 1, divisor_override=4),
        F.avg_pool2d(x, 4, 1, 2),
        F.avg_pool2d(x, 3, 3, 1),
    ]


@rule(
    aten.avg_pool3d,
    when=_has_inexact_window,
    needs=[static_shapes, floats],
    otherwise=cpu("HTP averages these windows wrongly"),
    why=QNN_2_51_FAULT.refusal,
    samples=[sample(lambda x: aten.avg_pool3d(x, [2], [1], [1], True, False, 2), (1, 2, 4, 5, 3), tolerance=0.02)],
)
@formula
def average_pool3d(x: Tensor, op: Op) -> Tensor:
    """With `ceil_mode`, a divisor or most padding, HTP averages wrongly. It becomes a matrix product for each dim."""
    return _by_products(x, op)


def _by_products(x: Tensor, pool: Op) -> Tensor:
    windows = list(zip(*(window_of(pool, name) for name in ("kernel_size", "stride", "padding"))))
    divisor, flags = pool["divisor_override"], (pool["ceil_mode"], pool["count_include_pad"])
    for dim, window in enumerate(windows, -len(windows)):
        options = *((1 if at < 2 else 0, size) for at, size in enumerate(window)), *flags
        basis = torch.eye(x.shape[dim], dtype=x.dtype)[:, None, None]
        x = from_rows(rows(x, dim) @ aten.avg_pool2d(basis, *options, divisor and 1)[:, 0, 0], x, dim)
    return x / divisor if divisor else x


def _has_wide_window(pool: Op) -> bool:
    is_global = statically_known_true(math.prod(pool.shape[-2:]) == 1)
    return pool.is_float and window_of(pool, "kernel_size")[1] >= NARROWEST_WRONG_WINDOW and not is_global


@rule(
    aten.avg_pool2d,
    when=_has_wide_window,
    needs=[static_shapes, floats],
    at=Stage.EXPORT,
    otherwise=cpu("HTP's fp16 average pool is wrong with a window this wide"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: (F.avg_pool2d(x, 8, 1), F.avg_pool2d(x, 11, 1, 5)), (1, 32, 21, 14), modes="fp16")],
)
@formula
def wide_average_pool(x: Tensor, op: Op) -> Tensor:
    """In fp16, several windows that are 7 or more wide can be wrong. They become such products too."""
    return _by_products(x, op)


@rule(
    *(aten.avg_pool1d, aten.avg_pool2d),
    when=_has_inexact_window,
    needs=[static_shapes, floats],
    otherwise=cpu("HTP averages these windows wrongly"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(_average_pools, (1, 2, 5, 7), modes="fp16 8a8w"),
        sample(lambda x: F.avg_pool2d(x + 1, 5, 2, 2, count_include_pad=False), (1, 8, 14, 14), modes="8a8w"),
    ],
)
def average_pool(op: Op, build: Builder) -> Node:
    """HTP averages wrongly with `ceil_mode`, a divisor, or padding around a window that is not an odd square.

    So it does with padding and a stride that equals the window, or with a stride and padding that is not counted.
    It becomes a pad, a depthwise convolution, and a scale for the edges.
    """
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


def _tile(pool: Op) -> list[int]:
    """The window of an average pool whose windows neither overlap nor leave gaps. Empty for any other."""
    if "output_size" in pool:
        tile, rest = zip(*(divmod(old, new) for old, new in zip(pooled_sizes(pool), pool.shape[-2:])))
        return [] if any(rest) else list(tile)
    kernel = window_of(pool, "kernel_size")
    return kernel if kernel == window_of(pool, "stride") and not is_padded(pool) else []


def _clips_partial_means(pool: Op) -> bool:
    if not (pool.encoding and pool.source.encoding and is_static(pool.source.value)) or pool.shape[-2:] == [1, 1]:
        return False
    return pool.encoding.range != pool.source.encoding.range and is_split_by_htp(_tile(pool))


@rule(
    *(aten.avg_pool2d, aten.adaptive_avg_pool2d),
    when=_clips_partial_means,
    at=Stage.ENCODED,
    otherwise=cpu("HTP clips the partial means of this pool"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda x: (F.avg_pool2d(x, 4), F.avg_pool2d(x, (10, 6)), F.adaptive_avg_pool2d(x, 3)),
            (1, 4, 24, 24),
            modes=mode,
            tolerance=tolerance,
        )
        for mode, tolerance in (("16a8w", 0.005), ("8a8w", 0.08))
    ],
)
def average_pool_in_steps(op: Op, build: Builder) -> Node:
    """Quantized, with even windows side by side, HTP halves the image first, and clips that to the result's range.

    The halvings become pools of their own, in the input's encoding.
    """
    x, tile = op["self"], _tile(op)
    while is_split_by_htp(tile):
        x = build.encode(build(aten.avg_pool2d.default, x, [2, 2], [2, 2]), op.source.encoding)
        tile = [size // 2 for size in tile]
    return build.encode(build(aten.avg_pool2d.default, x, tile, tile), op.encoding)
