"""The padding, stride and dilation of a convolution."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etnpu._compat.private.qualcomm import stock
from etnpu.backends.qualcomm._passes.ops.conv import MOST_GROUPS, is_dilated, stored_weight
from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule, unfixable
from etnpu.backends.qualcomm.utils.target import TILE_SIDE, Trait
from etnpu.backends.transforms.folding.fold_constants import FOLDED
from etnpu.backends.transforms.rewrite.rule import Need, Stage, cpu, static_shapes
from etnpu.backends.transforms.rewrite.samples import Sample, sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, is_static, per_dim, shape_of
from etnpu.exir.graph.reasons import Cause

aten = torch.ops.aten


@unfixable(
    aten.convolution,
    otherwise=cpu(
        "QNN's output padding must be less than the stride", Cause.SHAPE, hidden_from=[stock.CanonicalizeConv]
    ),
    on=Trait.QNN,
    why=STOCK_BUG.exception,
    samples=[
        sample(
            operator.call,
            (1, 2, 4, 4),
            layer=lambda: nn.ConvTranspose2d(2, 3, 2, padding=2, output_padding=2, dilation=3),
            modes="fp16",
            whole=False,
        )
    ],
)
def output_padding_beyond_stride(op: Op) -> bool:
    """Stock writes a dilation into the weight, which aborts if the output padding relies on that dilation."""
    return op["transposed"] and _pads_beyond_stride(op)


def _pads_beyond_stride(op: Op) -> bool:
    return any(map(operator.ge, *(per_dim(op[name], 3) for name in ("output_padding", "stride"))))


def _dilated_kernel(op: Op) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(op.operand("weight").shape[2:], per_dim(op["dilation"], 3))]


_dilation_rule = functools.partial(
    rule,
    needs=[
        stored_weight,
        Need(
            f"a weight that grows at most {MOST_GROUPS} times",
            lambda op: math.prod(_dilated_kernel(op)) <= MOST_GROUPS * math.prod(op.operand("weight").shape[2:]),
        ),
    ],
    on=Trait.FINAL_WEIGHTS,
)


def _spread_weight(op: Op) -> torch.Tensor:
    weight = torch.as_tensor(op.stored.tensor(op["weight"])).detach()
    spread, gaps = weight.new_zeros(*weight.shape[:2], *_dilated_kernel(op)), per_dim(op["dilation"], weight.dim() - 2)
    spread[tuple(slice(None, None, gap) for gap in (1, 1, *gaps))] = weight
    return spread


def _undilated(op: Op, build: Builder) -> Node:
    spread = _spread_weight(op)
    return build.update(weight=build.constant(spread, "weight"), dilation=[1] * (spread.dim() - 2))


@_dilation_rule(
    aten.conv3d.default,
    when=is_dilated,
    why=MISSING_FORM.refusal,
    samples=[sample(operator.call, (1, 2, 5, 5, 6), layer=lambda: nn.Conv3d(2, 3, 2, dilation=2), tolerance=0.01)],
)
def dilated_conv3d(op: Op, build: Builder) -> Node:
    """HTP has no dilation in 3-d. The weight gets zeros between its elements."""
    return _undilated(op, build)


def _dilated_transposed(**options: Any) -> Sample:
    layer = functools.partial(nn.ConvTranspose1d, 3, 4, 3, dilation=3)
    return sample(operator.call, (1, 3, 8), layer=layer, modes="16a8w", tolerance=0.01, **options)


@_dilation_rule(
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
    when=lambda op: is_dilated(op) and not _pads_beyond_stride(op),
    at=Stage.ANNOTATION,
    why=STOCK_BUG.wrong_values,
    samples=[_dilated_transposed()],
)
def dilated_transposed_conv(op: Op, build: Builder) -> Node:
    """Stock spreads a quantized weight with the code 0, which need not stand for zero. It is spread before."""
    return _undilated(op, build)


@unfixable(
    aten.convolution,
    otherwise=cpu("stock spreads this dilated weight with the wrong code", hidden_from=[stock.CanonicalizeConv]),
    on=Trait.QNN,
    why=STOCK_BUG.wrong_values,
    samples=[_dilated_transposed(quantized_by_stock=True, whole=False)],
)
def dilated_weight_with_an_offset(op: Op) -> bool:
    """Stock dilates a transposed convolution's weight wrongly, and a trained or quantized one cannot be mended."""
    encoding = op.operand("weight").encoding
    return op["transposed"] and is_dilated(op) and encoding is not None and encoding.zero_point != 0


def _has_misread_output_padding(op: Op) -> bool:
    starts, ends = per_dim(op["padding"], 3), per_dim(op["output_padding"], 3)
    return any(map(operator.gt, ends, starts)) or (op["groups"] > 1 and any(ends))


@rule(
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
    when=_has_misread_output_padding,
    needs=[stored_weight],
    on=Trait.FINAL_WEIGHTS,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(operator.call, shape, layer=layer, modes="fp16")
        for shape, layer in (
            ((1, 32, 5, 5), lambda: nn.ConvTranspose2d(32, 32, 3, 2, 1, 1, 32)),
            ((1, 1, 5, 2), lambda: nn.ConvTranspose2d(1, 32, 3, (2, 3), (1, 0), 1)),
            ((2, 2, 4), lambda: nn.ConvTranspose1d(2, 4, 4, 3, 1, 2, 2, dilation=4)),
        )
    ],
)
def output_padding(op: Op, build: Builder) -> Node:
    """HTP misreads one with groups, or beyond the padding. The weight gets that many zeros at its ends instead."""
    dims = op.operand("weight").rank - 2
    amounts = [amount for end in reversed(per_dim(op["output_padding"], dims)) for amount in (0, end)]
    weight = build.constant(F.pad(_spread_weight(op), amounts), "weight")
    weight.meta[FOLDED] = True  # So that it is lifted under a name that stock's edge passes find.
    return build.update(weight=weight, output_padding=[0] * dims, dilation=[1] * dims)


@unfixable(
    aten.convolution,
    otherwise=cpu("HTP misreads this output padding"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda x, w, bias: F.conv_transpose2d(x, w, bias, (2, 3), (1, 0), 1),
            *((1, 1, 5, 2), (1, 32, 3, 3), (32,)),
            modes="fp16",
            whole=False,
        )
    ],
)
def output_padding_of_a_computed_weight(op: Op) -> bool:
    """HTP misreads this output padding, and a trained, computed or quantized weight cannot be rewritten."""
    return op["transposed"] and _has_misread_output_padding(op)


@rule(
    aten.conv_transpose3d,
    when=lambda op: len(set(per_dim(op["padding"], 3))) > 1,
    needs=[static_shapes],
    keeps_encoding=True,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(operator.call, (1, 2, 3, 3, 3), layer=lambda: nn.ConvTranspose3d(2, 2, 3, 2, (0, 1, 1)), tolerance=0.01)
    ],
)
def transposed_conv3d_padding(op: Op, build: Builder) -> Node:
    """HTP mixes up paddings that differ by dim. The result is cropped instead."""
    result = build.again(padding=[0, 0, 0])
    for dim, amount in enumerate(per_dim(op["padding"], 3), op.rank - 3):
        result = build.cut(result, dim, amount, amount + op.shape[dim])
    return result


@unfixable(
    aten.convolution,
    otherwise=cpu("HTP mixes up the dims of this transposed convolution"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(operator.call, (1, 2, 3, 3, 3), layer=lambda: nn.ConvTranspose3d(2, 2, 3, (1, 3, 2)), whole=False)],
)
def uneven_transposed_conv3d(op: Op) -> bool:
    """A transposed one in 3-d is wrong, or crashes, if its height and its width have different strides."""
    is_uneven = len(set(per_dim(op["stride"], 3)[1:])) > 1 or len(set(op["padding"])) > 1
    return op["transposed"] and op.rank == 5 and is_uneven


def _paddings(op: Op) -> list[int]:
    """As `F.pad` takes them, with those of a pad that HTP fuses."""
    own = per_dim(op["padding"], op.operand("weight").rank - 2)
    both_sides = [amount for amount in reversed(own) for _ in range(2)]
    return list(map(sum, itertools.zip_longest(both_sides, _fused_pad(op), fillvalue=0)))


def _is_plain(op: Op) -> bool:
    """In one or two dims, not transposed, and not quantized yet."""
    return op.operand("weight").rank <= 4 and not op.get("transposed") and op.is_float and op.source.is_float


def _has_windows_of_padding(op: Op) -> bool:
    extents = [extent for extent in reversed(_dilated_kernel(op)) for _ in range(2)]
    return _is_plain(op) and any(map(statically_known_true, map(operator.ge, _paddings(op), extents)))


def _is_padded_too_wide(op: Op) -> bool:
    """Only one row was seen to fail with more than a tile, and a height of 24 not, so all that is lower counts."""
    if not _is_plain(op):
        return False
    dims, amounts = op.operand("weight").rank - 2, _paddings(op)
    is_low = dims == 1 or statically_known_true(op.source.shape[-2] < TILE_SIDE)
    steps = zip(op.shape[::-1], amounts[::2], reversed(per_dim(op["dilation"], dims)))
    has_lone_window = any(statically_known_true(size == 1) and amount % gap for size, amount, gap in steps)
    return (is_low and max(amounts[:2]) > TILE_SIDE) or has_lone_window


def _fused_pad(conv: Op) -> list[int]:
    """The amounts of the model's own pad of zeros, which HTP makes the convolution's padding in four dims."""
    pad = conv.source
    is_fused = pad.is_(aten.pad, aten.constant_pad_nd) and pad.rank == 4 and pad.get("mode", "constant") == "constant"
    return (
        list(pad["pad"][:4])
        if is_fused and not pad["value"] and is_static(pad.value) and not any(pad["pad"][4:])
        else []
    )


@rule(
    *(aten.conv1d.default, aten.conv2d.default, aten.convolution.default),
    when=_is_padded_too_wide,
    at=Stage.EXPORT,
    otherwise=cpu("HTP's fp16 convolution is wrong with this much padding"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(operator.call, (1, 4, 64), layer=lambda: nn.Conv1d(4, 4, 7, dilation=3, padding=9), modes="fp16"),
        sample(operator.call, (1, 4, 1, 64), layer=lambda: nn.Conv2d(4, 4, (1, 19), padding=(0, 9)), modes="fp16"),
        sample(lambda m, x: m(F.pad(x, (9, 9))), (1, 4, 1, 64), layer=lambda: nn.Conv2d(4, 4, (1, 19)), modes="fp16"),
        sample(operator.call, (5, 3, 3), layer=lambda: nn.Conv1d(3, 3, 3, padding=1, dilation=2), modes="fp16"),
    ],
)
def wide_conv_padding(op: Op, build: Builder) -> Node:
    """In fp16, one is wrong on a single row with a padding over 8, or with one window that is dilated and padded.

    The padding becomes an op of its own.
    """
    return _padded_apart(op, build)


@rule(
    *(aten.conv1d.default, aten.conv2d.default, aten.convolution.default),
    when=_has_windows_of_padding,
    needs=[static_shapes],
    otherwise=cpu("HTP's convolution is wrong with a padding as large as its kernel"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(operator.call, (1, 8, 9, 8), layer=lambda: nn.Conv2d(8, 8, 3, padding=3), modes="fp16"),
        sample(operator.call, (1, 128, 3, 3), layer=lambda: nn.Conv2d(128, 16, (3, 1), 2, 1), tolerance=0.01),
    ],
)
def conv_padding_beyond_kernel(op: Op, build: Builder) -> Node:
    """In fp16 and 16 bits, a window that holds nothing but padding is wrong. The padding becomes an op."""
    return _padded_apart(op, build)


def _pads_for_one_column(op: Op) -> bool:
    if not is_static(op.value) or not _is_plain(op) or not any(_paddings(op)):
        return False
    channels, *sizes = op.shape[1 - op.operand("weight").rank :]
    return sizes[-1] == 1 and 1 in (channels, sizes[0])


@rule(
    *(aten.conv1d.default, aten.conv2d.default, aten.convolution.default),
    when=_pads_for_one_column,
    at=Stage.EXPORT,
    otherwise=cpu("HTP's fp16 convolution is wrong with padding and a result of one column"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(operator.call, (1, 8, 64, 1), layer=lambda: nn.Conv2d(8, 1, (3, 1), padding=(1, 0)), modes="fp16"),
        sample(operator.call, (1, 2, 1, 2), layer=lambda: nn.Conv2d(2, 2, 3, 2, 1), modes="fp16"),
    ],
)
def conv_to_one_column(op: Op, build: Builder) -> Node:
    """In fp16, padding is wrong if the result is one pixel, or one column of one channel. It becomes an op."""
    return _padded_apart(op, build)


def _is_strided_9x9_depthwise(op: Op) -> bool:
    return _is_plain(op) and op.operand("weight").shape[1:] == [1, 9, 9] and per_dim(op["stride"], 2) == [2, 2]


@rule(
    *(aten.conv2d.default, aten.convolution.default),
    when=lambda op: op["groups"] > 1 and _is_strided_9x9_depthwise(op),
    needs=[static_shapes],
    at=Stage.EXPORT,
    otherwise=cpu("HTP's fp16 depthwise convolution is wrong with this kernel and stride"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(operator.call, (1, 32, 21, 14), layer=lambda: nn.Conv2d(32, 32, 9, 2, 4, groups=32), modes="fp16")],
)
def strided_9x9_depthwise_conv(op: Op, build: Builder) -> Node:
    """In fp16, a depthwise one of 9 by 9 is wrong with a stride of 2. It takes every row, and half are dropped."""
    dense, dim = build.again(stride=[1, 2]), op.rank - 2
    return build(aten.slice.Tensor, dense, dim, 0, shape_of(dense)[dim], 2)


def _padded_apart(op: Op, build: Builder) -> Node:
    x, amounts = op.source["self"] if _fused_pad(op) else op["input"], _paddings(op)
    shape = shape_of(x)
    for dim, low, high in zip(reversed(range(len(shape))), amounts[::2], amounts[1::2]):
        if low or high:
            # In lines, since HTP would fuse a pad of an image again.
            lines, step = (
                build.reshape(x, [1, math.prod(shape[:dim]), math.prod(shape[dim:])]),
                math.prod(shape[dim + 1 :]),
            )
            shape[dim] += low + high
            x = build.reshape(build(aten.pad.default, lines, [low * step, high * step]), shape)
    return build.update(input=x, padding=[0] * (op.operand("weight").rank - 2))
