"""Average and max pools, in the forms that HTP computes wrongly or lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.qualcomm import _passes as stock
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etnpu.backends.qualcomm._passes.ops.registry import rule, unfixable
from etnpu.backends.qualcomm.target import Trait
from etnpu.backends.transforms.ops.frames import from_rows, rows
from etnpu.backends.transforms.rewrite.builder import Builder
from etnpu.backends.transforms.rewrite.op import (
    Op,
    dtype_of,
    is_static,
    per_dim,
    shape_of,
)
from etnpu.backends.transforms.rewrite.rule import Need, Stage, as_usual, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import between, sample
from etnpu.backends.transforms.rewrite.tracing import formula

aten = torch.ops.aten

NARROWEST_WRONG_WINDOW = 7
_MAX_POOL = aten.max_pool2d_with_indices
_UNIT_WINDOW = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}
_NEGATIVE = between(-6, -2, 1, 2, 6, 6)  # A zero in place of the padding would win.
_no_indices = Need("that its indices are not used", lambda op: not op.uses(1))


def _pooled_sizes(pool: Op) -> list[int]:
    dims = int(pool.name.partition("pool")[2][0])  # as in avg_pool2d
    return pool.source.shape[-dims:]


def _window(pool: Op, name: str) -> list[int]:
    return per_dim(pool["kernel_size"] if name == "stride" and not pool[name] else pool[name], len(_pooled_sizes(pool)))


def _overhang(pool: Op) -> list[int]:
    """How far the last window reaches past the padding, which `ceil_mode` allows."""
    sizes, kernel = _pooled_sizes(pool), _window(pool, "kernel_size")
    dilation = _window(pool, "dilation") if "dilation" in pool else [1] * len(sizes)
    windows = zip(pool.shape[-len(sizes) :], kernel, _window(pool, "stride"), dilation)
    ends = [(count - 1) * stride + (size - 1) * step + 1 for count, size, stride, step in windows]
    return [max(0, end - size - 2 * pad) for end, size, pad in zip(ends, sizes, _window(pool, "padding"))]


def _has_inexact_window(pool: Op) -> bool:
    """Whether an average pool has a divisor of its own, a window past the padding, or padding that HTP misplaces."""
    kernel, padding = _window(pool, "kernel_size"), _window(pool, "padding")
    if len(kernel) == 3:
        is_plain = len(set(padding)) == 1 and not pool["count_include_pad"]
    else:
        is_plain = len(kernel) == 2 and kernel[0] == kernel[1] <= min(_pooled_sizes(pool)) and kernel[0] % 2 == 1
        is_plain &= kernel != _window(pool, "stride")
    return bool(pool.get("divisor_override") or any(_overhang(pool)) or (any(padding) and not is_plain))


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
    samples=[sample(lambda x: aten.avg_pool3d(x, [2], [1], [1], True, False, 2), (1, 2, 4, 5, 3), tolerance=0.02)],
)
@formula
def average_pool3d(x: Tensor, op: Op) -> Tensor:
    """With `ceil_mode`, a divisor or most padding, HTP averages wrongly. It becomes a matrix product for each dim."""
    return _by_products(x, op)


def _by_products(x: Tensor, pool: Op) -> Tensor:
    windows = list(zip(*(_window(pool, name) for name in ("kernel_size", "stride", "padding"))))
    divisor, flags = pool["divisor_override"], (pool["ceil_mode"], pool["count_include_pad"])
    for dim, window in enumerate(windows, -len(windows)):
        options = *((1 if at < 2 else 0, size) for at, size in enumerate(window)), *flags
        basis = torch.eye(x.shape[dim], dtype=x.dtype)[:, None, None]
        x = from_rows(rows(x, dim) @ aten.avg_pool2d(basis, *options, divisor and 1)[:, 0, 0], x, dim)
    return x / divisor if divisor else x


def _has_wide_window(pool: Op) -> bool:
    is_global = statically_known_true(math.prod(pool.shape[-2:]) == 1)
    return pool.is_float and _window(pool, "kernel_size")[1] >= NARROWEST_WRONG_WINDOW and not is_global


@rule(
    aten.avg_pool2d,
    when=_has_wide_window,
    needs=[static_shapes, floats],
    at=Stage.EXPORT,
    otherwise=cpu("HTP's fp16 average pool is wrong with a window this wide"),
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
    samples=[sample(_average_pools, (1, 2, 5, 7), modes="fp16 8a8w")],
)
def average_pool(op: Op, build: Builder) -> Node:
    """With `ceil_mode`, a divisor, or padding around a window that is not an odd square, HTP averages wrongly.

    It becomes a pad, a depthwise convolution, and a scale for the edges.
    """
    kernel, stride = _window(op, "kernel_size"), _window(op, "stride")
    sides = [(pad, pad + more) for pad, more in zip(_window(op, "padding"), _overhang(op))]
    widths = [width for side in reversed(sides) for width in side]
    ones = torch.ones(1, *_pooled_sizes(op), dtype=torch.float64)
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


def _tile(pool: Op) -> list[int] | None:
    """The window of an average pool whose windows neither overlap nor leave gaps."""
    if "output_size" in pool:
        tile, rest = zip(*(divmod(old, new) for old, new in zip(_pooled_sizes(pool), pool.shape[-2:])))
        return None if any(rest) else list(tile)
    kernel = _window(pool, "kernel_size")
    return kernel if kernel == _window(pool, "stride") and not any(_window(pool, "padding") + _overhang(pool)) else None


def _is_split_by_htp(tile: Sequence[int]) -> bool:
    return all(size > 2 and size % 2 == 0 for size in tile)


def _clips_partial_means(pool: Op) -> bool:
    if not (pool.encoding and pool.source.encoding and is_static(pool.source.value)) or pool.shape[-2:] == [1, 1]:
        return False
    return pool.encoding.range != pool.source.encoding.range and bool(tile := _tile(pool)) and _is_split_by_htp(tile)


@rule(
    *(aten.avg_pool2d, aten.adaptive_avg_pool2d),
    when=_clips_partial_means,
    at=Stage.ENCODED,
    otherwise=cpu("HTP clips the partial means of this pool"),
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
    while _is_split_by_htp(tile):
        x = build.encode(build(aten.avg_pool2d.default, x, [2, 2], [2, 2]), op.source.encoding)
        tile = [size // 2 for size in tile]
    return build.encode(build(aten.avg_pool2d.default, x, tile, tile), op.encoding)


@rule(
    aten.max_pool1d,
    needs=[static_shapes, floats],
    otherwise=as_usual(),
    samples=[sample(lambda x: (F.max_pool1d(x, 2), F.max_pool1d(x[0], 3, 2, 1)), (2, 3, 7))],
)
def max_pool1d(op: Op, build: Builder) -> Node:
    """A 2-d pool of one row."""
    *batch, channels, length = op.source.shape
    image = build.reshape(op["self"], [math.prod(batch), channels, 1, length])
    window = [[unit, *_window(op, name)] for name, unit in _UNIT_WINDOW.items()]
    return build.reshape(build(aten.max_pool2d.default, image, *window, op["ceil_mode"]), op.shape)


@rule(
    aten.max_pool3d,
    needs=[static_shapes, floats],
    otherwise=as_usual(hidden_from=[stock.DecomposeMaxPool3d]),
    samples=[
        sample(
            lambda x: (F.max_pool3d(x, 2), F.max_pool3d(x[0], (3, 3, 1), 2, (1, 1, 0), ceil_mode=True)), (2, 3, 4, 6, 5)
        )
    ],
)
def max_pool3d(op: Op, build: Builder) -> Node:
    """Two 2-d pools: one of each frame, and one across the frames."""
    *batch, channels, depth, height, width = op.source.shape
    window = {name: _window(op, name) for name in _UNIT_WINDOW}
    frames = build.reshape(op["self"], [math.prod(batch), channels * depth, height, width])
    frames = build(aten.max_pool2d.default, frames, *(sizes[1:] for sizes in window.values()), op["ceil_mode"])
    lines = build.reshape(frames, [math.prod(batch), channels, depth, math.prod(op.shape[-2:])])
    across = [[window[name][0], unit] for name, unit in _UNIT_WINDOW.items()]
    if across != [[unit] * 2 for unit in _UNIT_WINDOW.values()]:
        lines = build(aten.max_pool2d.default, lines, *across, op["ceil_mode"])
    return build.reshape(lines, op.shape)


@rule(
    *(_MAX_POOL, aten.avg_pool3d),
    when=lambda op: not op["stride"],
    at=Stage.ENCODED,
    on=Trait.QNN,
    otherwise=as_usual(),
    samples=[sample(lambda x: (F.max_pool2d(x, 2), F.avg_pool3d(x[None], 2)), (1, 2, 5, 7))],
)
def pool_without_stride(op: Op, build: Builder) -> Node:
    """Stock's builder needs the stride, so it is spelled out."""
    return build.update(stride=op["kernel_size"])


def _has_one_short_window(pool: Op) -> bool:
    if not is_static(pool.source.value) or pool.shape[-2:] != [1, 1] or 1 not in _pooled_sizes(pool):
        return False
    is_plain = not any(_window(pool, "padding") + _overhang(pool)) and _window(pool, "dilation") == [1, 1]
    return is_plain and _window(pool, "kernel_size") != _pooled_sizes(pool)


@rule(
    _MAX_POOL,
    when=_has_one_short_window,
    needs=[_no_indices],
    at=Stage.ENCODED,
    otherwise=cpu("HTP takes the maximum of the whole row for this pool"),
    samples=[sample(lambda x: (F.max_pool1d(x, 11), F.max_pool1d(x, 12, 9, 1)), (1, 16, 16), modes="fp16 8a8w")],
)
def max_pool_of_one_window(op: Op, build: Builder) -> Node:
    """On one row, a lone window is taken to be the whole row. What is beyond it is cut off first."""
    x = op["self"]
    with build.encoded(op.source.encoding):
        for dim, size in enumerate(_window(op, "kernel_size"), op.rank - 2):
            x = build.cut(x, dim, 0, size)
    return build.update(self=x)


def _skipped_dims(pool: Op) -> list[int]:
    """Of the two pooled dims, those along which it only picks elements."""
    kernel, stride = _window(pool, "kernel_size"), _window(pool, "stride")
    return [dim for dim in (0, 1) if kernel[dim] == 1 < stride[dim]]


@rule(
    _MAX_POOL,
    when=lambda op: op.is_float and _skipped_dims(op),
    at=Stage.ENCODED,
    otherwise=cpu("an fp16 max pool with a stride along a kernel of 1 crashes HTP's compiler"),
    needs=[_no_indices],
    samples=[sample(lambda x: (F.max_pool2d(x, (3, 1), 2), F.max_pool2d(x, 1, 2)), (1, 12, 7, 5), modes="fp16")],
)
def max_pool_that_skips(op: Op, build: Builder) -> Node:
    """In fp16, a stride along a kernel of 1 crashes HTP's compiler. It becomes a slice."""
    x, stride = op["self"], _window(op, "stride")
    for dim in _skipped_dims(op):
        x, stride[dim] = build(aten.slice.Tensor, x, op.rank - 2 + dim, 0, op.source.shape[dim - 2], stride[dim]), 1
    return build.update(self=x, stride=stride)


@rule(
    _MAX_POOL,
    when=lambda op: op.is_float and _window(op, "stride") == [2, 2] and _window(op, "kernel_size")[1] in (7, 8),
    needs=[_no_indices, Need("no padding", lambda op: not any(_window(op, "padding") + _overhang(op)))],
    at=Stage.DELEGATE,
    otherwise=cpu("HTP's fp16 max pool is wrong with this window"),
    samples=[sample(lambda x: (F.max_pool2d(x, 7, 2, 3), F.max_pool2d(x, (2, 8), 2)), (1, 8, 20, 20), modes="fp16")],
)
def wide_max_pool(op: Op, build: Builder) -> Node:
    """In fp16, it is wrong with a stride of 2 and a width of 7 or 8. It becomes two narrower pools."""
    height, width = _window(op, "kernel_size")
    narrowed = build.results(build.again(kernel_size=[1, width - 2], stride=[1, 1]))[0]
    return build.update(self=narrowed, kernel_size=[height, 3])


def _misses_end_padding(pool: Op, starts: Sequence[int]) -> bool:
    """Whether HTP's fp16 pool would read stale data in place of the end of a pad that starts with these amounts."""
    is_even = any(size % 2 == 0 for size in _window(pool, "kernel_size"))
    return is_even and 2 in _window(pool, "stride") and any(start % 2 for start in starts)


def _margins(pool: Op) -> tuple[list[int], list[int]]:
    """With less padding at the end than at the start, HTP returns zeros in the last column."""
    before = _window(pool, "padding")
    return before, [pad + more for pad, more in zip(before, _overhang(pool))] if pool["ceil_mode"] else before


def _pool_unpadded(build: Builder, padded: Node) -> Node:
    return build.update(self=padded, padding=[0, 0], ceil_mode=False)


def _repeat_edges(op: Op, build: Builder) -> Node:
    """A window that reaches the padding holds the edge too, so copies of the edge change no maximum."""
    x, shape = op["self"], op.source.shape
    for dim, start, end in zip(range(len(shape) - 2, len(shape)), *_margins(op)):
        first, last = ((0, 1), start), ((shape[dim] - 1, shape[dim]), end)
        head, tail = ([build(aten.slice.Tensor, x, dim, *span)] * n if n else [] for span, n in (first, last))
        x = build(aten.cat.default, [*head, x, *tail], dim) if head or tail else x
    return _pool_unpadded(build, x)


_edges_can_repeat = [_no_indices, static_shapes, Need("no dilation", lambda op: _window(op, "dilation") == [1, 1])]
_LOSES_PADDING = cpu("HTP loses the value of the padding in this fp16 max pool")


@rule(
    _MAX_POOL,
    when=lambda op: op.is_float and (any(op["padding"]) or op["ceil_mode"]),
    needs=_edges_can_repeat,
    at=Stage.ENCODED,
    on=Trait.V68,
    otherwise=_LOSES_PADDING,
    samples=[
        sample(
            lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 3, 2, ceil_mode=True)),
            _NEGATIVE,
            modes="fp16",
            socs=socs,
        )
        for socs in ("SM8350", "SM8650 SM8350")
    ],
)
def float_max_pool_padding(op: Op, build: Builder) -> Node:
    """Any fp16 padding, that of `ceil_mode` too, turns into zeros. The edges are repeated in its place."""
    return _repeat_edges(op, build)


@rule(
    _MAX_POOL,
    when=lambda op: op.is_float and _misses_end_padding(op, op["padding"]),
    needs=_edges_can_repeat,
    at=Stage.ENCODED,
    on=Trait.QNN,
    otherwise=_LOSES_PADDING,
    samples=[sample(lambda x: [F.max_pool2d(x, kernel, 2, 1) for kernel in (2, 4, (3, 2))], _NEGATIVE, modes="fp16")],
)
def even_max_pool_padding(op: Op, build: Builder) -> Node:
    """In fp16, an even kernel with a stride of 2 reads stale data for the padding. The edges are repeated instead."""
    return _repeat_edges(op, build)


@rule(
    _MAX_POOL,
    when=lambda op: any(op["padding"]),
    needs=[_no_indices, Need("static sizes under `ceil_mode`", lambda op: not op["ceil_mode"] or is_static(op.value))],
    at=Stage.ENCODED,
    on=Trait.QNN,
    otherwise=cpu("QNN's max pool pads with zero"),
    samples=[
        sample(lambda x: (F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, (3, 2), padding=(1, 0))), _NEGATIVE)
    ],
)
def max_pool_padding(op: Op, build: Builder) -> Node:
    """QNN pads with zero, so the padding moves into a pad of the lowest value."""
    (top, left), (bottom, right) = _margins(op)
    lowest = op.encoding.range[0] if op.encoding else -math.inf
    padded = build(aten.constant_pad_nd.default, op["self"], [left, right, top, bottom], lowest)
    return _pool_unpadded(build, build.encode(padded, op.encoding))


def _pad_before(pool: Op) -> Op | None:
    return pool.source if pool.source.is_(aten.constant_pad_nd) else None


def _pool_of_pad(amounts: tuple[int, ...], kernel: int, **options: Any) -> Any:
    pool = lambda x: F.max_pool2d(F.pad(x * 2, amounts, value=-19.0), kernel)  # noqa: E731
    return sample(pool, _NEGATIVE, modes="fp16", whole=False, **options)


@unfixable(
    _MAX_POOL,
    otherwise=cpu("HTP loses the last column of a max pool that is padded more at the start"),
    samples=[_pool_of_pad((1, 0, 1, 0), 2)],
)
def max_pool_of_leading_pad(op: Op) -> bool:
    """After a pad that adds more at the start, HTP loses the last column."""
    amounts = pad["pad"] if (pad := _pad_before(op)) else ()
    return any(start > end for start, end in zip(amounts[::2], amounts[1::2]))


@unfixable(_MAX_POOL, otherwise=_LOSES_PADDING, samples=[_pool_of_pad((1, 1, 1, 1), 2)])
def even_max_pool_of_pad(op: Op) -> bool:
    """In fp16, an even kernel with a stride of 2 reads stale data for the model's own pad."""
    pad = _pad_before(op)
    return pad is not None and pad.is_float and _misses_end_padding(op, pad["pad"][::2])


@unfixable(_MAX_POOL, otherwise=_LOSES_PADDING, on=Trait.V68, samples=[_pool_of_pad((1, 1, 1, 1), 3, socs="SM8350")])
def float_max_pool_of_pad(op: Op) -> bool:
    """In fp16, the model's own pad before it turns into zeros."""
    pad = _pad_before(op)
    return pad is not None and pad.is_float and pad["value"] != 0
