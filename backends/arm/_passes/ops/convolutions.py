"""Convolutions and linear layers."""

from __future__ import annotations

import math
import operator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from etnpu.backends.arm._passes.ops.registry import Profile, rule
from etnpu.backends.transforms.ops.frames import shape_around, with_batch
from etnpu.backends.transforms.rewrite.rule import Need, Stage, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, SPEED, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, is_dequantize
from etnpu.exir.graph.op import Op, per_dim, shape_of
from etnpu.exir.graph.reasons import Cause

aten = torch.ops.aten

_LONGEST_STRIDE, _WIDEST_DILATION = 3, 2  # that the NPU has
_PRODUCTS_A_COPY = 250  # By Vela's estimates, copying an element takes as long as so many products.
_LARGEST_JOIN = 2**18  # A larger one would strain a board's SRAM.
_BLOCK = 16  # It stores so many channels side by side.
_SPATIAL_DIMS = {
    **dict.fromkeys([aten.conv1d, aten.conv_transpose1d], 1),
    **dict.fromkeys([aten.conv2d, aten.conv_transpose2d, aten.avg_pool2d], 2),
    **dict.fromkeys([aten.adaptive_avg_pool2d, aten._adaptive_avg_pool2d], 2),
    aten.conv3d: 3,
}


@rule(
    *_SPATIAL_DIMS,
    when=lambda op: op.rank == _SPATIAL_DIMS[op.aten.overloadpacket] + 1,
    needs=[static_shapes],
    at=Stage.ANNOTATION | Stage.EDGE,
    otherwise=cpu("stock's passes need a batch dim", Cause.SHAPE),
    why=STOCK_BUG.exception,
    samples=[
        sample(lambda x: (F.adaptive_avg_pool2d(x, 3), F.avg_pool2d(x, 2)), (2, 4, 4), modes="tosa-fp tosa-int"),
        sample(lambda conv, x: conv(x), (2, 4, 4), layer=lambda: nn.ConvTranspose2d(2, 3, 2), modes="tosa-int"),
    ],
)
def without_a_batch(op: Op, build: Builder) -> Node:
    """Stock's passes abort on an input with no batch dim. It gets one."""
    return with_batch(op, build)


def _with_zeros_between(build: Builder, x: Node, dim: int, factor: int, size: int) -> Node:
    """Each slice along `dim` is followed by `factor - 1` of zeros, and the first `size` are kept."""
    shape = shape_of(x)
    if factor == 1:
        return x
    rows = build.reshape(x, shape_around(shape, dim))
    spread = build(aten.pad.default, rows, [0, (factor - 1) * shape_of(rows)[-1]])
    return build.cut(build.reshape(spread, [*shape[:dim], shape[dim] * factor, *shape[dim + 1 :]]), dim, 0, size)


@rule(
    aten.conv_transpose2d,
    when=lambda op: op["groups"] > 1 and shape_of(op["weight"])[:2] != [op["groups"], 1],
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    why=STOCK_BUG.exception,
    samples=[
        sample(operator.call, (1, 4, 4, 4), layer=lambda: nn.ConvTranspose2d(4, 8, 3, 2, groups=2), modes="u55 u85"),
        sample(operator.call, (4, 4, 4), layer=lambda: nn.ConvTranspose2d(4, 4, 3, groups=2), modes="u85"),
    ],
)
@formula
def grouped_transposed_conv(x: Tensor, weight: Tensor, bias: Any, groups: int, op: Op) -> Tensor:
    """The quantizer takes its input channels for its output channels. Each group is a convolution of its own."""
    window = {name: op[name] for name in ("stride", "padding", "output_padding", "dilation")}
    biases = [None] * groups if bias is None else bias.chunk(groups)
    parts = zip(x.chunk(groups, -3), weight.chunk(groups), biases)
    return torch.cat([F.conv_transpose2d(*part, **window) for part in parts], -3)


@rule(
    aten.conv_transpose2d,
    when=lambda op: per_dim(op["stride"], 2) not in ([1, 1], [2, 2]),
    needs=[static_shapes, Need("no dilation", lambda op: per_dim(op["dilation"], 2) == [1, 1])],
    at=Stage.ANNOTATION,
    on=Profile.U55,
    why=MISSING_FORM.refusal,
    samples=[
        sample(operator.call, (1, 4, 5, 3), layer=lambda: nn.ConvTranspose2d(4, 2, 5, (3, 2), 1, (2, 1)), modes="u55"),
        sample(operator.call, (2, 3, 3, 4), layer=lambda: nn.ConvTranspose2d(3, 4, 4, 4, 0, (3, 0)), modes="u55"),
    ],
)
def strided_transposed_conv(op: Op, build: Builder) -> Node:
    """The NPU has strides of 1 and 2 only. Zeros between the pixels make up the rest, and are multiplied too."""
    strides, extras = per_dim(op["stride"], 2), per_dim(op["output_padding"], 2)
    kept = 1 if any(stride % 2 for stride in strides) else 2
    x = build(aten.permute.default, op["input"], [0, 2, 3, 1])  # The NPU's own order, in which these are views.
    for dim, stride, extra in zip((1, 2), strides, extras):
        factor = stride // kept
        x = _with_zeros_between(build, x, dim, factor, (shape_of(x)[dim] - 1) * factor + 1 + extra // kept)
    x = build(aten.contiguous.default, build(aten.permute.default, x, [0, 3, 1, 2]))
    return build.again(input=x, stride=[kept, kept], output_padding=[extra % kept for extra in extras])


@rule(
    aten.conv_transpose1d,
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    why=MISSING_FORM.refusal,
    samples=[sample(operator.call, (1, 4, 9), layer=lambda: nn.ConvTranspose1d(4, 3, 4, 2, 1), modes="u55 u85")],
)
@formula
def transposed_conv_in_one_dim(x: Tensor, weight: Tensor, bias: Any, groups: int, op: Op) -> Tensor:
    """It runs on an image of one row."""
    units = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1}
    window = {name: [unit, *per_dim(op[name], 1)] for name, unit in units.items()}
    return F.conv_transpose2d(x.unsqueeze(2), weight.unsqueeze(2), bias, groups=groups, **window)


def _window(op: Op, name: str) -> list[int]:
    return per_dim(op[name], op.rank - 2)


def _convolved(x: Tensor, weight: Tensor, bias: Any, **window: Any) -> Tensor:
    return (F.conv1d if x.dim() == 3 else F.conv2d)(x, weight, bias, **window)


def _padded(x: Tensor, padding: list[int], more: int = 0) -> Tensor:
    """`more` is for the end of the last dim, and may be negative."""
    widths = [each for each in reversed(padding) for _ in ("start", "end")]
    widths[1] += more
    return F.pad(x, widths) if any(widths) else x


_one_group = Need("one group", lambda op: op["groups"] == 1)


@rule(
    aten.conv1d.default,
    when=lambda op: _window(op, "stride")[0] > _LONGEST_STRIDE and _window(op, "dilation") == [1],
    needs=[static_shapes, floats, _one_group],
    at=Stage.ANNOTATION,
    on=Profile.ETHOS,
    why=MISSING_FORM.refusal,
    samples=[sample(operator.call, (1, 2, 203), layer=lambda: nn.Conv1d(2, 4, 25, 16, 5), modes="u55")],
)
@formula
def frames_of_a_signal(x: Tensor, weight: Tensor, bias: Any, op: Op) -> Tensor:
    """A long stride is slow, and with padding the U55 lacks it. The samples of one stride become channels."""
    (stride,), (padding,) = _window(op, "stride"), _window(op, "padding")
    taps = -(-weight.shape[2] // stride)
    x = _padded(x, [padding], (op.shape[2] + taps - 1) * stride - x.shape[2] - 2 * padding)
    weight = _padded(weight, [0], taps * stride - weight.shape[2])
    x, weight = (each.mT.reshape(len(each), -1, stride * each.shape[1]).mT for each in (x, weight))
    return F.conv1d(x, weight, bias)


@rule(
    *(aten.conv1d.default, aten.conv2d.default),
    when=lambda op: max(_window(op, "stride")) > _LONGEST_STRIDE and any(_window(op, "padding")),
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    on=Profile.U55,
    why=MISSING_FORM.refusal,
    samples=[sample(operator.call, (1, 3, 19, 18), layer=lambda: nn.Conv2d(3, 4, 7, 4, 3), modes="u55")],
)
@formula
def padding_before_a_long_stride(x: Tensor, weight: Tensor, bias: Any, op: Op) -> Tensor:
    """The NPU takes a stride above 3 only without padding, which therefore becomes an op."""
    window = {name: op[name] for name in ("stride", "dilation", "groups")}
    return _convolved(_padded(x, _window(op, "padding")), weight, bias, **window)


def _wide_dims(op: Op) -> list[int]:
    sizes = zip(_window(op, "dilation"), op.operand("weight").shape[2:])
    return [dim for dim, (gap, taps) in enumerate(sizes, 2) if gap > _WIDEST_DILATION and taps > 1]


def _taps(op: Op) -> int:
    return math.prod(op.operand("weight").shape[2:])


def _repays(op: Op, copies: int) -> bool:
    """Whether the products with zeros cost more than so many copies of the input."""
    _, channels, *kernel = op.operand("weight").shape
    filled = math.prod((taps - 1) * gap + 1 for taps, gap in zip(kernel, _window(op, "dilation")))
    return bool(_wide_dims(op)) and (filled - _taps(op)) * max(channels, 8) >= copies * _PRODUCTS_A_COPY


@rule(
    aten.conv1d.default,
    when=lambda op: _repays(op, 1) and _window(op, "stride") == [1],
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    on=Profile.ETHOS,
    why=SPEED,
    samples=[sample(operator.call, (1, 64, 50), layer=lambda: nn.Conv1d(64, 32, 3, 1, 11, 8, 2), modes="u55 u85")],
)
@formula
def dilation_as_columns(x: Tensor, weight: Tensor, bias: Any, groups: int, op: Op) -> Tensor:
    """Vela fills a dilation above 2 with zeros. In rows of that length, the taps lie one below the other."""
    (gap,), (padding,) = _window(op, "dilation"), _window(op, "padding")
    whole_rows, rest = divmod(padding, gap)
    x = _padded(x, [rest], -(x.shape[2] + 2 * rest) % gap)
    image = F.conv2d(x.reshape(*x.shape[:2], -1, gap), weight.unsqueeze(3), bias, 1, (whole_rows, 0), 1, groups)
    return image.flatten(2)[..., : op.shape[2]] if math.prod(image.shape[2:]) > op.shape[2] else image


@rule(
    aten.conv2d.default,
    when=lambda op: _repays(op, _taps(op)) and _taps(op) * op.source.value.numel() <= _LARGEST_JOIN,
    needs=[static_shapes, floats, _one_group],
    at=Stage.ANNOTATION,
    on=Profile.ETHOS,
    why=SPEED,
    samples=[sample(operator.call, (1, 32, 12, 13), layer=lambda: nn.Conv2d(32, 32, 3, 1, 4, 4), modes="u55 u85")],
)
@formula
def dilation_as_channels(x: Tensor, weight: Tensor, bias: Any, op: Op) -> Tensor:
    """In an image, what each tap of such a dilation reads is cut out, and the parts are joined as channels."""
    x, dilation = _padded(x, _window(op, "padding")), _window(op, "dilation")
    for dim in _wide_dims(op):
        gap, taps, dilation[dim - 2] = dilation[dim - 2], weight.shape[dim], 1
        x = torch.cat([x.narrow(dim, tap * gap, x.shape[dim] - (taps - 1) * gap) for tap in range(taps)], 1)
        weight = torch.cat([weight.narrow(dim, tap, 1) for tap in range(taps)], 1)
    return F.conv2d(x, weight, bias, op["stride"], 0, dilation)


@rule(
    *(aten.matmul.default, aten.mm.default),
    when=lambda op: op.stored.is_weight(op.args[1]) and Op(op.args[1]).rank == 2,
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    on=Profile.ETHOS,
    why=SPEED,
    samples=[sample(lambda layer, x: x @ layer.weight, (16, 32), layer=lambda: nn.Linear(32, 32), modes="u55")],
)
def product_with_a_weight(op: Op, build: Builder) -> Node:
    """The U55 multiplies two tensors an element at a time. With a stored one, the product is a linear layer."""
    x, weight = op.args
    return build(aten.linear.default, x, build(aten.permute.default, weight, [1, 0]))


def _is_planar_image(op: Op) -> bool:
    if op.rank != 4 or not op.source.encoding or op.source.shape[1] not in (2, 3, 4):
        return False
    image = op.source
    while image.is_(Kind.CONVERSION | Kind.POINTWISE | Kind.PAD):
        image = image.source
    return (
        image.node.op == "placeholder" and image.value.is_contiguous() and not math.prod(op.source.shape[2:]) % _BLOCK
    )


@rule(
    aten.convolution,
    when=_is_planar_image,
    needs=[static_shapes],
    at=Stage.DELEGATE,
    on=Profile.U85,
    why=SPEED,
    samples=[sample(operator.call, (1, 3, 32, 32), layer=lambda: nn.Conv2d(3, 8, 3, 2), modes="u85")],
)
def planes_to_pixels(op: Op, build: Builder) -> Node:
    """Transposing an image of few channels is slow. A product with zeros and ones interleaves 16 pixels at a time."""
    batch, channels, height, width = op.source.shape
    picks = torch.eye(channels * _BLOCK, dtype=torch.int8).view(channels, _BLOCK, -1).transpose(0, 1)
    codes = build.constant(picks.reshape(-1, channels * _BLOCK, 1, 1).contiguous(), "picks")
    weight = build(torch.ops.quantized_decomposed.dequantize_per_tensor.default, codes, 1.0, 0, -127, 127, torch.int8)
    with build.encoded(op.source.encoding):
        runs = build.reshape(op["input"], [batch, channels, height * width // _BLOCK, _BLOCK])
        planes = build(aten.cat.default, [build.cut(runs, 1, at, at + 1) for at in range(channels)], 3)
        planes = build(aten.permute.default, planes, [0, 3, 1, 2])
        pixels = build(aten.convolution.default, planes, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
        pixels = build.reshape(build(aten.permute.default, pixels, [0, 2, 3, 1]), [batch, height, width, channels])
        return build.update(input=build(aten.permute.default, pixels, [0, 3, 1, 2]))


def _normed_conv() -> nn.Module:
    return nn.Sequential(nn.Conv2d(2, 4, 1, bias=False), nn.BatchNorm2d(4))


def _has_a_float_bias(op: Op) -> bool:
    is_quantized = is_dequantize(op["input"]) and op.operand("weight").is_(Kind.DEQUANTIZE)
    return is_quantized and op["bias"] is not None and op.operand("bias").is_weight


@rule(
    *(aten.conv1d, aten.conv2d),
    when=_has_a_float_bias,
    at=Stage.EXPORT,
    why=STOCK_BUG.refusal,
    samples=[sample(operator.call, (2, 2, 4, 4), layer=_normed_conv, modes="u55", trained=True)],
)
def bias_of_a_folded_norm(op: Op, build: Builder) -> Node | None:
    """Folding a batch norm after training leaves a float bias on a layer that had none. It is quantized."""
    weight, bias = op.operand("weight"), cast(Tensor, op.operand("bias").constant).detach()
    steps = weight.operand("scales").constant if "scales" in weight else torch.full(bias.shape, weight["scale"])
    if steps is None or (codes := bias.double() / (steps := steps * op.operand("input")["scale"])).abs().max() >= 2**30:
        return None
    parts = build.constant(codes.round().int()), build.constant(steps), build.constant(torch.zeros_like(codes).long())
    restore = torch.ops.quantized_decomposed.dequantize_per_channel.default
    return build.update(bias=build(restore, *parts, 0, 1 - 2**31, 2**31 - 1, torch.int32))
