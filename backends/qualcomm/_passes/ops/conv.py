"""Convolutions and linear layers."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.qualcomm import _passes as stock
from executorch.backends.qualcomm.builders.node_visitor import PER_CHANNEL_ENCODING, dq_ops
from torch import nn
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etnpu.backends.qualcomm._passes.ops.registry import rule, unfixable
from etnpu.backends.qualcomm.target import Trait
from etnpu.backends.transforms.folding.fold_constants import FOLDED
from etnpu.backends.transforms.rewrite.builder import Builder
from etnpu.backends.transforms.rewrite.op import (
    Op,
    is_static,
    per_dim,
    shape_of,
)
from etnpu.backends.transforms.rewrite.rule import Need, Stage, as_usual, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import Sample, sample
from etnpu.exir.backend.reasons import Cause
from etnpu.exir.program.provenance import get_note

aten = torch.ops.aten

MOST_GROUPS = 32  # Without its groups, the weight and the work grow by this factor.
_TILE = 8  # Rows and columns.
IN_BLOCKS = "etnpu_weight_in_blocks"  # The note on a layer whose weight the quantizer will cut into blocks.
LAYERS = (
    *(aten.linear, aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
)
_stored_weight = Need("a stored weight", lambda op: op.operand("weight").is_weight)


def _grouped_transposed(dims: int, groups: int) -> Callable[[], nn.Module]:
    def layer() -> nn.Module:
        conv = (nn.ConvTranspose2d, nn.ConvTranspose3d)[dims - 2](groups * 3, groups * 4, 2, 2, groups=groups)
        conv.weight.data *= torch.linspace(0.3, 2, 4).view(-1, *[1] * dims)
        return conv

    return layer


@rule(
    aten.conv_transpose2d,
    aten.conv_transpose3d,
    when=lambda op: op["groups"] > 1,
    needs=[
        Need(f"at most {MOST_GROUPS} groups", lambda op: op["groups"] <= MOST_GROUPS),
        _stored_weight,
    ],
    at=Stage.ANNOTATION,
    on=Trait.FINAL_WEIGHTS,
    otherwise=as_usual(),
    samples=[
        sample(operator.call, (1, 6, 3, 3), layer=_grouped_transposed(2, 2), modes="8a8w"),
        sample(operator.call, (1, 6, 3, 3, 3), layer=_grouped_transposed(3, 2), modes="8a8w"),
    ],
)
def ungrouped_transposed_conv(op: Op, build: Builder) -> Node:
    """Before it is quantized, one with groups gets a block-diagonal weight and one group."""
    return _ungrouped(op, build)


def _ungrouped(op: Op, build: Builder) -> Node:
    groups, weight = op["groups"], op.stored.tensor(op["weight"])
    blocks = torch.as_tensor(weight).detach().unflatten(0, (groups, -1))
    dense = blocks.new_zeros(groups, blocks.shape[1], groups, *blocks.shape[2:])
    dense[range(groups), :, range(groups)] = blocks
    return build.update(weight=build.constant(dense.flatten(2, 3).flatten(0, 1), "weight"), groups=1)


def _multiplies_depth(op: Op) -> bool:
    channels, depth, *_ = op.operand("weight").shape
    is_plain = {*per_dim(op["stride"], 3), *per_dim(op["dilation"], 3)} == {1}
    return not op.get("transposed") and depth == 1 and 1 < op["groups"] < channels and not is_plain


@rule(
    *(aten.conv1d, aten.conv2d, aten.convolution),
    when=lambda op: _multiplies_depth(op) and op.rank == op.operand("weight").rank,
    needs=[static_shapes],
    otherwise=cpu("HTP computes this depthwise convolution wrongly"),
    samples=[
        sample(operator.call, (1, 8, 9), layer=lambda: nn.Conv1d(8, 16, 3, 2, groups=8), modes="fp16 8a8w 16a8w"),
        sample(operator.call, (1, 8, 9, 9), layer=lambda: nn.Conv2d(8, 16, 3, dilation=2, groups=8), modes="fp16"),
    ],
)
def depth_multiplier(op: Op, build: Builder) -> Node:
    """With a stride or a dilation, a depthwise one with several filters a channel is wrong. Each gets its own copy."""
    sources = torch.arange(op["groups"], dtype=torch.int32).repeat_interleave(op.shape[1] // op["groups"])
    copies = build(aten.index_select.default, op["input"], 1, build.constant(sources))
    return build.update(input=build.encode(copies, op.source.encoding), groups=len(sources))


def _is_shallow_2x2(op: Op) -> bool:
    return op["groups"] in (3, 4) and not op.get("transposed") and op.operand("weight").shape[1:] == [1, 2, 2]


def _shallow_2x2(channels: int, **options: Any) -> Sample:
    layer = functools.partial(nn.Conv2d, channels, channels, 2, 2, groups=channels)
    return sample(operator.call, (1, channels, 8, 8), layer=layer, modes="8a8w", **options)


@rule(
    aten.conv2d,
    when=_is_shallow_2x2,
    needs=[_stored_weight],
    at=Stage.ANNOTATION,
    on=Trait.FINAL_WEIGHTS,
    otherwise=as_usual(),
    samples=[_shallow_2x2(3), _shallow_2x2(4)],
)
def shallow_depthwise_conv(op: Op, build: Builder) -> Node:
    """In 8 bits, a 2 by 2 depthwise one on 3 or 4 channels is wrong. It gets a diagonal weight and one group."""
    return _ungrouped(op, build)


@unfixable(
    aten.convolution,
    otherwise=cpu("in 8 bits, HTP computes this depthwise convolution wrongly: use one group"),
    samples=[_shallow_2x2(3, quantized_by_stock=True, tolerance=0.04)],
)
def quantized_shallow_depthwise_conv(op: Op) -> bool:
    """The same fault, where the weight is trained, computed or already quantized."""
    return _is_shallow_2x2(op) and op.encoding is not None and op.encoding.bits <= 8


@rule(
    *LAYERS[2:],
    when=lambda op: op.rank < op.operand("weight").rank,
    otherwise=as_usual(),
    on=Trait.QNN,
    samples=[sample(operator.call, (3, 9, 8), layer=lambda: nn.Conv2d(3, 4, 3, dilation=2), modes="fp16 8a8w")],
)
def conv_without_batch(op: Op, build: Builder) -> Node:
    """exir adds the batch dim after the quantizer has run, which leaves the op without encodings. It is added first."""
    return build(aten.squeeze.dim, build.again(input=build(aten.unsqueeze.default, op["input"], 0)), 0)


def _views_linear_in_five_dims(op: Op) -> bool:
    source = op.source
    while source.is_(aten.view_copy, aten.relu, aten.hardtanh, aten.clamp):  # HTP fuses these too.
        source = source.source
    return (
        op.rank == 5
        and source.is_(aten.linear, aten.matmul, aten.mm)
        and op.shape[-1] in (1, source.shape[-1])
        and source.rank < 5
    )


@rule(
    aten.view_copy,
    when=_views_linear_in_five_dims,
    at=Stage.LAID_OUT,
    otherwise=cpu("HTP fuses a linear layer and this view of it wrongly"),
    samples=[
        sample(operator.call, (4, 4, 2, 4, 2), layer=lambda: nn.Linear(2, 4), tolerance=0.01),
        sample(lambda layer, x: layer(x).relu(), (4, 4, 2, 4, 2), layer=lambda: nn.Linear(2, 4), modes="8a8w"),
        sample(lambda x: (x @ torch.tensor([[1.0, 2], [3, -4]])).view(1, 4, 2, 2, 1), (8, 2), modes="fp16"),
    ],
)
def linear_of_rank_5(op: Op, build: Builder) -> Node:
    """HTP fuses a matrix product with a view of rank 5, and then crashes or is wrong. An op is put between them."""
    with build.encoded(op.encoding):
        return build.update(self=build(aten.maximum.default, op["self"], op["self"]))


@unfixable(
    aten.convolution,
    otherwise=cpu("HTP computes this grouped transposed convolution wrongly: use one group"),
    samples=[
        sample(operator.call, (1, 6, 3, 3, 3), layer=_grouped_transposed(3, 2), modes="fp16", whole=False),
        sample(operator.call, (1, 99, 3, 3), layer=_grouped_transposed(2, 33), modes="8a8w", whole=False),
    ],
)
def grouped_transposed_conv(op: Op) -> bool:
    """HTP ignores the groups of a transposed one in 3-d, and misreads per-channel scales in 2-d."""
    return op["transposed"] and op["groups"] > 1 and (op.rank == 5 or op["weight"].target in PER_CHANNEL_ENCODING)


@unfixable(
    aten.convolution,
    otherwise=cpu(
        "QNN takes a 1-d or a dilated transposed convolution only with a stored weight",
        Cause.SHAPE,
        hidden_from=[stock.CanonicalizeConv],
    ),
    on=Trait.QNN,
    samples=[sample(lambda x, w: F.conv1d(x, w.tanh()), (1, 2, 7), (3, 2, 3), modes="fp16", whole=False)],
)
def computed_conv_weight(op: Op) -> bool:
    """In 1-d, or transposed and dilated, stock takes the first operand of a computed weight for the weight."""
    weight = op.operand("weight")
    return _gets_a_new_weight(op) and not (weight.source if weight.node.target in dq_ops else weight).is_weight


def _gets_a_new_weight(op: Op) -> bool:
    """From stock's `CanonicalizeConv`."""
    is_transposed = op.get("transposed") or "transpose" in op.name
    return op.operand("weight").rank == 3 or (is_transposed and _is_dilated(op))


def _exact_in_4_bits(width: int = 32) -> nn.Module:
    layer = nn.Linear(64, width)
    layer.weight.data, layer.bias.data = torch.randint(-1, 2, (width, 64)) / 4, torch.randn(width) * 3
    return layer


@rule(
    aten.linear,
    when=lambda op: op["bias"] is not None and get_note(op.node, IN_BLOCKS),
    at=Stage.ANNOTATION,
    otherwise=as_usual(),
    samples=[sample(operator.call, (3, 64), layer=_exact_in_4_bits, modes="16a4w_block", intermittent=True)],
)
def bias_beside_blocks(op: Op, build: Builder) -> Node:
    """With a weight in blocks, HTP is wrong in some compiles of one graph. The bias is added afterwards."""
    return build(aten.add.Tensor, build(aten.linear.default, op["input"], op["weight"]), op["bias"])


@rule(
    aten.linear,
    when=lambda op: get_note(op.node, IN_BLOCKS),
    needs=[static_shapes, _stored_weight],
    at=Stage.ANNOTATION,
    otherwise=as_usual(),
    samples=[sample(operator.call, (8, 64), layer=functools.partial(_exact_in_4_bits, 1024), modes="16a4w_block")],
)
def linear_in_blocks(op: Op, build: Builder) -> Node:
    """With a weight in blocks, HTP fails on most layers that widen, and garbles others. It is a 1x1 convolution."""
    weight: Any = op.operand("weight").constant
    rows = build.reshape(op["input"], [1, 1, math.prod(op.shape[:-1]), weight.shape[1]])
    image, kernel = build(aten.permute.default, rows, [0, 3, 1, 2]), build.constant(weight.detach()[..., None, None])
    return build.reshape(build(aten.permute.default, build(aten.conv2d.default, image, kernel), [0, 2, 3, 1]), op.shape)


@rule(
    *LAYERS,
    when=lambda op: isinstance(op["bias"], Node) and op["bias"].op == "get_attr" and len(op["bias"].users) > 1,
    at=Stage.ANNOTATION,
    otherwise=as_usual(),
    samples=[
        sample(
            lambda conv, x: (conv(x * 20), conv(x * 0.3)), (1, 3, 6, 6), layer=lambda: nn.Conv2d(3, 4, 3), modes="8a8w"
        ),
        sample(lambda fc, x: (fc(x), fc.bias), (2, 3), layer=lambda: nn.Linear(3, 4), modes="8a8w", whole=False),
    ],
)
def shared_bias(op: Op, build: Builder) -> Node:
    """A bias has the scale of its call's input, so a layer that is called twice quantizes it for each call."""
    # The same tensor, under a name of its own: the quantizer deletes the one that it has folded.
    return build.update(bias=build.constant(op.stored.tensor(op["bias"]), "bias"))  # type: ignore[arg-type]


def _shares_second_operand(op: Op) -> bool:
    first, second = op.args[:2]
    return op.dtype.is_floating_point and (first is second or (second.op == "placeholder" and len(second.users) > 1))


@rule(
    *(aten.matmul, aten.mm.default, aten.bmm.default),
    when=_shares_second_operand,
    needs=[static_shapes],
    at=Stage.ANNOTATION,
    otherwise=as_usual(),
    samples=[sample(lambda x, y: (x @ x, y.tanh() @ y), (4, 4), (4, 4), modes="16a8w")],
)
def shared_matmul_operand(op: Op, build: Builder) -> Node:
    """In 16 bits, the second operand needs a symmetric encoding, so one that is read elsewhere gets a view."""
    name = list(op.arguments)[1]
    return build.update(**{name: build(aten.view.default, op[name], op.operand(name).shape)})


@rule(
    *(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding),
    needs=[static_shapes, floats],
    otherwise=as_usual(),
    samples=[sample(operator.call, (1, 3, 6, 7), layer=lambda: nn.Conv2d(3, 4, (2, 3), padding="same", dilation=3))],
)
def named_padding(op: Op, build: Builder) -> Node:
    """exir pads for `padding="same"` after the quantizer has run. It is done first."""
    kernel = op.operand("weight").shape[2:]
    gaps = per_dim(op["dilation"], len(kernel))
    totals = [(size - 1) * gap * (op["padding"] == "same") for size, gap in zip(kernel, gaps)]
    extra, x = [amount for total in reversed(totals) for amount in (0, total % 2)], op["input"]
    x = build(aten.pad.default, x, extra) if any(extra) else x
    window = per_dim(op["stride"], len(kernel)), [total // 2 for total in totals], gaps
    return build(op.aten.overloadpacket.default, x, op["weight"], op["bias"], *window, op["groups"])


@unfixable(
    aten.convolution,
    otherwise=cpu(
        "QNN's output padding must be less than the stride", Cause.SHAPE, hidden_from=[stock.CanonicalizeConv]
    ),
    on=Trait.QNN,
    samples=[
        sample(
            lambda x, w: F.conv_transpose2d(x, w, None, 1, 2, 2, 1, 3),
            (1, 2, 4, 4),
            (2, 3, 2, 2),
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


def _shares_weight_with_another_op(op: Op) -> bool:
    weight = op.operand("weight")
    is_shared = weight.is_weight and any(user.target is not op.node.target for user in weight.node.users)
    return is_shared and not _gets_a_new_weight(op)


@rule(
    *LAYERS[2:],
    when=_shares_weight_with_another_op,
    at=Stage.EXPORT,
    on=Trait.QNN,
    otherwise=as_usual(),
    samples=[
        sample(lambda conv, x: (conv(x), x * conv.weight), (2, 2, 3, 3), layer=lambda: nn.Conv2d(2, 2, 3), modes="fp16")
    ],
)
def tied_conv_weight(op: Op, build: Builder) -> Node:
    """Stock transposes a convolution's weight for every op that reads it. The convolution gets one of its own."""
    return build.update(weight=build.constant(torch.as_tensor(op.operand("weight").constant).detach(), "weight"))


def _dilated_kernel(op: Op) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(op.operand("weight").shape[2:], per_dim(op["dilation"], 3))]


def _is_dilated(op: Op) -> bool:
    return set(per_dim(op["dilation"], 3)) != {1}


_dilation_rule = functools.partial(
    rule,
    needs=[
        _stored_weight,
        Need(
            f"a weight that grows at most {MOST_GROUPS} times",
            lambda op: math.prod(_dilated_kernel(op)) <= MOST_GROUPS * math.prod(op.operand("weight").shape[2:]),
        ),
    ],
    on=Trait.FINAL_WEIGHTS,
    otherwise=as_usual(),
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
    when=_is_dilated,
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
    when=lambda op: _is_dilated(op) and not _pads_beyond_stride(op),
    at=Stage.ANNOTATION,
    samples=[_dilated_transposed()],
)
def dilated_transposed_conv(op: Op, build: Builder) -> Node:
    """Stock spreads a quantized weight with the code 0, which need not stand for zero. It is spread before."""
    return _undilated(op, build)


@unfixable(
    aten.convolution,
    otherwise=cpu("stock spreads this dilated weight with the wrong code", hidden_from=[stock.CanonicalizeConv]),
    on=Trait.QNN,
    samples=[_dilated_transposed(quantized_by_stock=True)],
)
def dilated_weight_with_an_offset(op: Op) -> bool:
    """The same fault, where the weight is trained or already quantized."""
    encoding = op.operand("weight").encoding
    return op["transposed"] and _is_dilated(op) and encoding is not None and encoding.zero_point != 0


def _has_misread_output_padding(op: Op) -> bool:
    starts, ends = per_dim(op["padding"], 3), per_dim(op["output_padding"], 3)
    return any(map(operator.gt, ends, starts)) or (op["groups"] > 1 and any(ends))


@rule(
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
    when=_has_misread_output_padding,
    needs=[_stored_weight],
    on=Trait.FINAL_WEIGHTS,
    otherwise=as_usual(),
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
    samples=[
        sample(
            lambda x, w: F.conv_transpose2d(x, w, None, (2, 3), (1, 0), 1),
            (1, 1, 5, 2),
            (1, 32, 3, 3),
            modes="fp16",
            whole=False,
        )
    ],
)
def output_padding_of_a_computed_weight(op: Op) -> bool:
    """The same fault, where the weight is trained, computed or already quantized."""
    return op["transposed"] and _has_misread_output_padding(op)


@rule(
    aten.conv_transpose3d,
    when=lambda op: len(set(per_dim(op["padding"], 3))) > 1,
    needs=[static_shapes],
    keeps_encoding=True,
    otherwise=as_usual(),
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
    is_low = dims == 1 or statically_known_true(op.source.shape[-2] < _TILE)
    steps = zip(op.shape[::-1], amounts[::2], reversed(per_dim(op["dilation"], dims)))
    has_lone_window = any(statically_known_true(size == 1) and amount % gap for size, amount, gap in steps)
    return (is_low and max(amounts[:2]) > _TILE) or has_lone_window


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
    samples=[
        sample(operator.call, (1, 8, 9, 8), layer=lambda: nn.Conv2d(8, 8, 3, padding=3), modes="fp16"),
        sample(operator.call, (1, 128, 3, 3), layer=lambda: nn.Conv2d(128, 16, (3, 1), 2, 1), tolerance=0.01),
    ],
)
def conv_padding_beyond_kernel(op: Op, build: Builder) -> Node:
    """The same, where a window holds nothing but padding. That fails in 16 bits too."""
    return _padded_apart(op, build)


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
