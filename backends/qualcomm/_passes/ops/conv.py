"""Convolutions and linear layers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.builders.node_visitor import PER_CHANNEL_ENCODING, dq_ops
from torch import Tensor, nn
from torch.fx import Node

from etnpu._compat.private.qualcomm import stock
from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule, unfixable
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.rewrite.rule import Need, Stage, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import Sample, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, per_dim
from etnpu.exir.graph.provenance import get_note
from etnpu.exir.graph.reasons import Cause

aten = torch.ops.aten

MOST_GROUPS = 32  # Without its groups, the weight and the work grow by this factor.
IN_BLOCKS = "etnpu_weight_in_blocks"  # The note on a layer whose weight the quantizer will cut into blocks.
LAYERS = (
    *(aten.linear, aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
)
stored_weight = Need("a stored weight", lambda op: op.operand("weight").is_weight)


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
        stored_weight,
    ],
    at=Stage.ANNOTATION,
    on=Trait.FINAL_WEIGHTS,
    why=QNN_2_51_FAULT.wrong_values,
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
    why=QNN_2_51_FAULT.wrong_values,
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


def _is_wrong_when_shallow(op: Op) -> bool:
    depth, *kernel = op.operand("weight").shape[1:]
    is_wide = max(kernel) >= 8 and set(op["stride"]) == {2}
    return op["groups"] in (3, 4) and depth == 1 and not op.get("transposed") and (kernel == [2, 2] or is_wide)


def _shallow(channels: int, kernel: int = 2, **options: Any) -> Sample:
    layer = functools.partial(nn.Conv2d, channels, channels, kernel, 2, groups=channels)
    return sample(operator.call, (1, channels, 6 + kernel, 6 + kernel), layer=layer, modes="8a8w", **options)


@rule(
    aten.conv2d,
    when=_is_wrong_when_shallow,
    needs=[stored_weight],
    at=Stage.ANNOTATION,
    on=Trait.FINAL_WEIGHTS,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[_shallow(3, 8), _shallow(3), _shallow(4)],
)
def shallow_depthwise_conv(op: Op, build: Builder) -> Node:
    """In 8 bits, a depthwise one on 3 or 4 channels is wrong if it is 2 by 2, or 8 or more long with a stride of 2.

    It gets a diagonal weight and one group.
    """
    return _ungrouped(op, build)


@unfixable(
    aten.convolution,
    otherwise=cpu("in 8 bits, HTP computes this depthwise convolution wrongly: use one group"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[_shallow(3, quantized_by_stock=True, whole=False, tolerance=0.04)],
)
def quantized_shallow_depthwise_conv(op: Op) -> bool:
    """Such an 8-bit depthwise convolution on 3 or 4 channels is wrong, and this weight cannot be rewritten."""
    return _is_wrong_when_shallow(op) and op.encoding is not None and op.encoding.bits <= 8


@rule(
    *LAYERS[2:],
    when=lambda op: op.rank < op.operand("weight").rank,
    on=Trait.QNN,
    why=STOCK_BUG.refusal,
    samples=[sample(operator.call, (3, 9, 8), layer=lambda: nn.Conv2d(3, 4, 3, dilation=2), modes="fp16 8a8w")],
)
def conv_without_batch(op: Op, build: Builder) -> Node:
    """exir adds the batch dim after the quantizer has run, which leaves the op without encodings. It is added first."""
    return build(aten.squeeze.dim, build.again(input=build(aten.unsqueeze.default, op["input"], 0)), 0)


@unfixable(
    aten.convolution,
    otherwise=cpu("HTP computes this grouped transposed convolution wrongly: use one group"),
    why=QNN_2_51_FAULT.wrong_values,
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
    why=STOCK_BUG.exception,
    samples=[sample(lambda x, w: F.conv1d(x, w.tanh()), (1, 2, 7), (3, 2, 3), modes="fp16", whole=False)],
)
def computed_conv_weight(op: Op) -> bool:
    """In 1-d, or transposed and dilated, stock takes the first operand of a computed weight for the weight."""
    weight = op.operand("weight")
    return _gets_a_new_weight(op) and not (weight.source if weight.node.target in dq_ops else weight).is_weight


def is_dilated(op: Op) -> bool:
    return set(per_dim(op["dilation"], 3)) != {1}


def _gets_a_new_weight(op: Op) -> bool:
    """From stock's `CanonicalizeConv`."""
    is_transposed = op.get("transposed") or "transpose" in op.name
    return op.operand("weight").rank == 3 or (is_transposed and is_dilated(op))


def _exact_in_4_bits(width: int = 32) -> nn.Module:
    layer = nn.Linear(64, width)
    layer.weight.data, layer.bias.data = torch.randint(-1, 2, (width, 64)) / 4, torch.randn(width) * 3
    return layer


def _ternary_convolution() -> nn.Module:
    layer = nn.Conv2d(32, 32, 3, bias=False)
    layer.weight.data = torch.randint(-1, 2, layer.weight.shape) / 4
    layer.weight.data[:, 0, 0, 0] = 1.5 / 4  # The observer puts the largest weight at one and a half steps.
    return layer


@rule(
    torch.ops.quantized_decomposed.dequantize_per_channel,
    when=lambda op: op["dtype"] == torch.int8 and op["quant_max"] - op["quant_min"] < 4,
    at=Stage.EDGE,
    on=Trait.BEFORE_V73,
    why=QNN_2_51_FAULT.refusal,
    samples=[
        sample(operator.call, (1, 32, 6, 6), layer=_ternary_convolution, modes="16a2w", socs=soc)
        for soc in ("SM8350", "SM8450")
    ],
)
def weight_in_2_bits(op: Op, build: Builder) -> Node:
    """A linear layer with a 2-bit weight is wrong, and a convolution is refused. Its codes are stored in 4 bits."""
    return build.update(quant_min=-7, quant_max=7)


@rule(
    aten.linear,
    when=lambda op: op["bias"] is not None and get_note(op.node, IN_BLOCKS),
    at=Stage.ANNOTATION,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(operator.call, (3, 64), layer=_exact_in_4_bits, modes="16a4w_block", intermittent=True)],
)
def bias_beside_blocks(op: Op, build: Builder) -> Node:
    """With a weight in blocks, HTP is wrong in some compiles of one graph. The bias is added afterwards."""
    return build(aten.add.Tensor, build(aten.linear.default, op["input"], op["weight"]), op["bias"])


@rule(
    aten.linear,
    when=lambda op: get_note(op.node, IN_BLOCKS),
    needs=[static_shapes, stored_weight],
    at=Stage.ANNOTATION,
    why=QNN_2_51_FAULT.refusal,
    samples=[sample(operator.call, (8, 64), layer=functools.partial(_exact_in_4_bits, 1024), modes="16a4w_block")],
)
def linear_in_blocks(op: Op, build: Builder) -> Node:
    """With a weight in blocks, HTP fails on most layers that widen, and garbles others. It is a 1x1 convolution."""
    weight: Any = op.operand("weight").constant
    rows = build.reshape(op["input"], [1, 1, math.prod(op.shape[:-1]), weight.shape[1]])
    image, kernel = build(aten.permute.default, rows, [0, 3, 1, 2]), build.constant(weight.detach()[..., None, None])
    return build.reshape(build(aten.permute.default, build(aten.conv2d.default, image, kernel), [0, 2, 3, 1]), op.shape)


@rule(
    aten.linear,
    when=lambda op: not op.operand("weight").is_weight and op.operand("weight").rank == 2,
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    on=Trait.FINAL_WEIGHTS,
    why=STOCK_BUG.refusal,
    samples=[sample(lambda x, w, b: F.linear(x, w.tanh(), b), (6, 32), (4, 32), (4,), modes="16a8w 8a8w")],
)
@formula
def linear_with_a_computed_weight(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The quantizer gives it the encoding of a stored weight, which HTP refuses. It becomes a matmul."""
    return x @ weight.permute(1, 0) if bias is None else x @ weight.permute(1, 0) + bias


@rule(
    *LAYERS,
    when=lambda op: isinstance(op["bias"], Node) and op["bias"].op == "get_attr" and len(op["bias"].users) > 1,
    at=Stage.ANNOTATION,
    why=STOCK_BUG.wrong_values,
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
    readers = [user for user in second.users if user.op != "call_module"]  # That one only checks the input's size.
    return op.dtype.is_floating_point and (first is second or (second.op == "placeholder" and len(readers) > 1))


@rule(
    *(aten.matmul, aten.mm.default, aten.bmm.default),
    when=_shares_second_operand,
    needs=[static_shapes],
    at=Stage.ANNOTATION,
    why=STOCK_BUG.refusal,
    samples=[sample(lambda x, y: (x @ x, y.tanh() @ y), (4, 4), (4, 4), modes="16a8w")],
)
def shared_matmul_operand(op: Op, build: Builder) -> Node:
    """In 16 bits, the second operand needs a symmetric encoding, so one that is read elsewhere gets a view."""
    name = list(op.arguments)[1]
    return build.update(**{name: build(aten.view.default, op[name], op.operand(name).shape)})


@rule(
    *(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding),
    needs=[static_shapes, floats],
    why=STOCK_BUG.refusal,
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


def _shares_weight_with_another_op(op: Op) -> bool:
    weight = op.operand("weight")
    is_shared = weight.is_weight and any(user.target is not op.node.target for user in weight.node.users)
    return is_shared and not _gets_a_new_weight(op)


@rule(
    *LAYERS[2:],
    when=_shares_weight_with_another_op,
    at=Stage.EXPORT,
    on=Trait.QNN,
    why=STOCK_BUG.wrong_values,
    samples=[
        sample(lambda conv, x: (conv(x), x * conv.weight), (2, 2, 3, 3), layer=lambda: nn.Conv2d(2, 2, 3), modes="fp16")
    ],
)
def tied_conv_weight(op: Op, build: Builder) -> Node:
    """Stock transposes a convolution's weight for every op that reads it. The convolution gets one of its own."""
    return build.update(weight=build.constant(torch.as_tensor(op.operand("weight").constant).detach(), "weight"))
