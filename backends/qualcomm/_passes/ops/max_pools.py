"""Max pools, in the forms that HTP computes wrongly or lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch.fx import Node

from etnpu._compat.private.qualcomm import stock
from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule, unfixable
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.ops.pool_windows import (
    UNIT_WINDOW,
    is_padded,
    is_split_by_htp,
    overhang,
    pooled_sizes,
    window_of,
)
from etnpu.backends.transforms.rewrite.rule import Need, Stage, as_usual, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import between, sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, is_static

aten = torch.ops.aten

_MAX_POOL = aten.max_pool2d_with_indices
NEGATIVE = between(-6, -2, 1, 2, 6, 6)  # A zero in place of the padding would win.
_no_indices = Need("that its indices are not used", lambda op: not op.uses(1))


@rule(
    aten.max_pool3d,
    needs=[static_shapes, floats],
    otherwise=as_usual(hidden_from=[stock.DecomposeMaxPool3d]),
    why=MISSING_FORM.exception,
    samples=[
        sample(
            lambda x: (F.max_pool3d(x, 2), F.max_pool3d(x[0], (3, 3, 1), 2, (1, 1, 0), ceil_mode=True)), (2, 3, 4, 6, 5)
        )
    ],
)
def max_pool3d(op: Op, build: Builder) -> Node:
    """Two 2-d pools: one of each frame, and one across the frames."""
    *batch, channels, depth, height, width = op.source.shape
    window = {name: window_of(op, name) for name in UNIT_WINDOW}
    frames = build.reshape(op["self"], [math.prod(batch), channels * depth, height, width])
    frames = build(aten.max_pool2d.default, frames, *(sizes[1:] for sizes in window.values()), op["ceil_mode"])
    lines = build.reshape(frames, [math.prod(batch), channels, depth, math.prod(op.shape[-2:])])
    across = [[window[name][0], unit] for name, unit in UNIT_WINDOW.items()]
    if across != [[unit] * 2 for unit in UNIT_WINDOW.values()]:
        lines = build(aten.max_pool2d.default, lines, *across, op["ceil_mode"])
    return build.reshape(lines, op.shape)


@rule(
    *(_MAX_POOL, aten.avg_pool3d),
    when=lambda op: not op["stride"],
    at=Stage.ENCODED,
    on=Trait.QNN,
    why=STOCK_BUG.refusal,
    samples=[sample(lambda x: (F.max_pool2d(x, 2), F.avg_pool3d(x[None], 2)), (1, 2, 5, 7))],
)
def pool_without_stride(op: Op, build: Builder) -> Node:
    """Stock's builder needs the stride, so it is spelled out."""
    return build.update(stride=op["kernel_size"])


def _covered_sizes(pool: Op) -> list[int]:
    windows = zip(pool.shape[-2:], window_of(pool, "stride"), window_of(pool, "kernel_size"))
    return [(count - 1) * stride + size for count, stride, size in windows]


def _reads_the_rest(pool: Op) -> bool:
    """Whether HTP would read what lies beyond the last window."""
    if not is_static(pool.source.value) or is_padded(pool):
        return False
    rest = max(size - covered for size, covered in zip(pooled_sizes(pool), _covered_sizes(pool)))
    if not rest or window_of(pool, "dilation") != [1, 1]:
        return False
    kernel = window_of(pool, "kernel_size")
    is_halved = kernel == window_of(pool, "stride") and is_split_by_htp(kernel) and pool.is_quantized and rest > 1
    return is_halved or (pool.shape[-2:] == [1, 1] and 1 in pooled_sizes(pool))


@rule(
    _MAX_POOL,
    when=_reads_the_rest,
    needs=[_no_indices],
    at=Stage.ENCODED,
    otherwise=cpu("HTP reads beyond the last window of this max pool"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(lambda x: (F.max_pool1d(x, 11), F.max_pool1d(x, 12, 9, 1)), (1, 16, 16), modes="fp16 8a8w"),
        sample(lambda x: (F.max_pool2d(x, 4), F.max_pool2d(x, 8, 8, (0, 3))), (1, 8, 18, 22), modes="16a8w"),
    ],
)
def max_pool_with_a_rest(op: Op, build: Builder) -> Node:
    """A lone window on one row is taken for the whole row, and even windows side by side can crash in 16 bits.

    What is beyond the last window is cut off first.
    """
    x = op["self"]
    with build.encoded(op.source.encoding):
        for dim, size in enumerate(_covered_sizes(op), op.rank - 2):
            x = build.cut(x, dim, 0, size)
    return build.update(self=x)


def _skipped_dims(pool: Op) -> list[int]:
    """Of the two pooled dims, those along which it only picks elements."""
    kernel, stride = window_of(pool, "kernel_size"), window_of(pool, "stride")
    return [dim for dim in (0, 1) if kernel[dim] == 1 < stride[dim]]


@rule(
    _MAX_POOL,
    when=lambda op: op.is_float and _skipped_dims(op),
    at=Stage.ENCODED,
    otherwise=cpu("an fp16 max pool with a stride along a kernel of 1 crashes HTP's compiler"),
    needs=[_no_indices],
    why=QNN_2_51_FAULT.crash,
    samples=[sample(lambda x: (F.max_pool2d(x, (3, 1), 2), F.max_pool2d(x, 1, 2)), (1, 12, 7, 5), modes="fp16")],
)
def max_pool_that_skips(op: Op, build: Builder) -> Node:
    """In fp16, a stride along a kernel of 1 crashes HTP's compiler. It becomes a slice."""
    x, stride = op["self"], window_of(op, "stride")
    for dim in _skipped_dims(op):
        x, stride[dim] = build(aten.slice.Tensor, x, op.rank - 2 + dim, 0, op.source.shape[dim - 2], stride[dim]), 1
    return build.update(self=x, stride=stride)


@rule(
    _MAX_POOL,
    when=lambda op: op.is_float and window_of(op, "stride") == [2, 2] and window_of(op, "kernel_size")[1] in (7, 8),
    needs=[_no_indices, Need("no padding", lambda op: not is_padded(op))],
    at=Stage.DELEGATE,
    otherwise=cpu("HTP's fp16 max pool is wrong with this window"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: (F.max_pool2d(x, 7, 2, 3), F.max_pool2d(x, (2, 8), 2)), (1, 8, 20, 20), modes="fp16")],
)
def wide_max_pool(op: Op, build: Builder) -> Node:
    """In fp16, it is wrong with a stride of 2 and a width of 7 or 8. It becomes two narrower pools."""
    height, width = window_of(op, "kernel_size")
    narrowed = build.results(build.again(kernel_size=[1, width - 2], stride=[1, 1]))[0]
    return build.update(self=narrowed, kernel_size=[height, 3])


def misses_end_padding(pool: Op, starts: Sequence[int]) -> bool:
    """Whether HTP's fp16 pool would read stale data in place of the end of a pad that starts with these amounts."""
    is_even = any(size % 2 == 0 for size in window_of(pool, "kernel_size"))
    return is_even and 2 in window_of(pool, "stride") and any(start % 2 for start in starts)


def _margins(pool: Op) -> tuple[list[int], list[int]]:
    """With less padding at the end than at the start, HTP returns zeros in the last column."""
    before = window_of(pool, "padding")
    return before, [pad + more for pad, more in zip(before, overhang(pool))] if pool["ceil_mode"] else before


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


_edges_can_repeat = [_no_indices, static_shapes, Need("no dilation", lambda op: window_of(op, "dilation") == [1, 1])]
_LOSES_PADDING = cpu("HTP loses the value of the padding in this fp16 max pool")


@rule(
    _MAX_POOL,
    when=lambda op: op.is_float and (any(op["padding"]) or op["ceil_mode"]),
    needs=_edges_can_repeat,
    at=Stage.ENCODED,
    on=Trait.V68,
    otherwise=_LOSES_PADDING,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 3, 2, ceil_mode=True)),
            NEGATIVE,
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
    when=lambda op: op.is_float and misses_end_padding(op, op["padding"]),
    needs=_edges_can_repeat,
    at=Stage.ENCODED,
    on=Trait.QNN,
    otherwise=_LOSES_PADDING,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: [F.max_pool2d(x, kernel, 2, 1) for kernel in (2, 4, (3, 2))], NEGATIVE, modes="fp16")],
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
    why=QNN_2_51_FAULT.refusal,
    samples=[
        sample(lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True), between(-6, -2, 1, 2, 5, 5), modes="8a8w"),
        sample(lambda x: (F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, (3, 2), None, (1, 0))), NEGATIVE),
    ],
)
def max_pool_padding(op: Op, build: Builder) -> Node:
    """HTP refuses some padding under `ceil_mode`. All padding moves into a pad of the lowest value."""
    (top, left), (bottom, right) = _margins(op)
    lowest = op.encoding.range[0] if op.encoding else -math.inf
    padded = build(aten.constant_pad_nd.default, op["self"], [left, right, top, bottom], lowest)
    return _pool_unpadded(build, build.encode(padded, op.encoding))


@unfixable(
    _MAX_POOL,
    otherwise=_LOSES_PADDING,
    on=Trait.V68,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda x: F.max_pool2d(F.pad(x, (1,) * 4, value=-math.inf), 3, 1),
            between(-6, -2, 1, 32, 8, 8),
            modes="fp16",
            socs="SM8350",
            whole=False,
        )
    ],
)
def float_max_pool_of_pad(op: Op) -> bool:
    """In fp16, the model's own pad before it turns into zeros."""
    return op.source.is_(aten.constant_pad_nd) and op.source.is_float and op.source["value"] != 0
