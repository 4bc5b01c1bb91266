"""Normalization layers, and the norms that models write out."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.registry import rule
from etnpu.backends.qualcomm.target import Trait
from etnpu.backends.transforms.rewrite.builder import Builder
from etnpu.backends.transforms.rewrite.op import Op, dtype_of, is_static, is_tensor, shape_of
from etnpu.backends.transforms.rewrite.rule import Need, Stage, as_usual, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample

aten = torch.ops.aten

_SMALLEST_DIVISOR = 2.0**-12  # Well inside fp16's normal range.
_MOST_SQUARES = 2**15  # Of at most 1 each, whose sum fp16 holds.
_STATISTICS = ("weight", "bias", "running_mean", "running_var")


def _as_image(build: Builder, x: Node) -> Node:
    batch, channels, *sizes = shape_of(x)
    return build.reshape(x, [batch, channels, math.prod(sizes[:-1]), math.prod(sizes[-1:])])


def _has_wider_weights(op: Op) -> bool:
    return op.source.dtype == torch.float16 and any(dtype_of(each) == torch.float32 for each in op.node.all_input_nodes)


@rule(
    *(aten.layer_norm, aten.group_norm, aten.batch_norm, aten.instance_norm, aten.rms_norm),
    when=lambda op: all(map(is_tensor, op.node.all_input_nodes)) and _has_wider_weights(op),
    otherwise=as_usual(),
    samples=[sample(lambda norm, x: norm(x.half()).float(), (4, 8), layer=lambda: nn.LayerNorm(8), modes="fp16")],
)
def norm_under_autocast(op: Op, build: Builder) -> Node:
    """Neither HTP nor the CPU takes an fp16 input with fp32 weights, as autocast leaves them. The input is cast."""
    return build.cast(build.again(input=build.cast(op["input"], torch.float32)), op.dtype)


@rule(
    *(aten.group_norm, aten.native_group_norm),
    when=lambda op: op.rank != 4,
    needs=[static_shapes, Need("a call of `F.group_norm`", lambda op: op.is_(aten.group_norm))],
    otherwise=cpu("HTP's group norm is right in four dims only"),
    on=Trait.QNN,
    samples=[
        sample(
            lambda norm, x: norm(x + torch.arange(4.0).view(4, 1, 1)),
            (4, 6, 5),
            layer=lambda: nn.GroupNorm(2, 6),
            tolerance=0.01,
        )
    ],
)
def group_norm_rank(op: Op, build: Builder) -> Node:
    """In three dims, HTP takes the batch for a spatial dim. It runs in four."""
    return build.reshape(build.again(input=_as_image(build, op["input"])), op.shape)


def _batch_norm(channels: int, **options: object) -> Callable[[], nn.Module]:
    def layer() -> nn.Module:
        norm = nn.BatchNorm1d(channels, eps=0.1, **options)  # type: ignore[arg-type]
        for tensor in (*norm.parameters(), norm.get_buffer("running_mean")):
            tensor.data.normal_()
        norm.get_buffer("running_var").uniform_(0.1, 2)
        return norm

    return layer


def _has_stored_statistics(op: Op) -> bool:
    given = [op.operand(name) for name in _STATISTICS if op[name] is not None]
    return op["running_mean"] is not None and all(each.is_weight for each in given)


def _as_affine(op: Op) -> tuple[Tensor, Tensor]:
    """The factor and the shift of each channel."""
    weight, bias, mean, variance = (op[name] and op.operand(name).constant for name in _STATISTICS)
    factor = (1 if weight is None else weight.detach()) * (variance.double() + op["eps"]).rsqrt()
    shift = (0 if bias is None else bias.detach()) - factor * mean
    return factor.to(op.dtype), shift.to(op.dtype)


_stored_statistics = Need("stored weights and statistics", _has_stored_statistics)


@rule(
    aten.batch_norm,
    when=lambda op: not op["training"],
    needs=[static_shapes, floats, _stored_statistics],
    at=Stage.ANNOTATION,
    on=Trait.FINAL_WEIGHTS,
    otherwise=as_usual(),
    samples=[sample(operator.call, (4, 3), layer=_batch_norm(3), modes="8a8w 16a8w")],
)
def batch_norm_before_quantizing(op: Op, build: Builder) -> Node:
    """Stock gives the folded weight of a lone one the encoding of the unfolded. It becomes a depthwise convolution."""
    factor, shift = _as_affine(op)
    weight, bias = build.constant(factor.view(-1, 1, 1, 1), "weight"), build.constant(shift, "bias")
    image = build(aten.conv2d.default, _as_image(build, op["input"]), weight, bias, [1, 1], [0, 0], [1, 1], len(shift))
    return build.reshape(image, op.shape)


def _is_folded(op: Op) -> bool:
    return op["eps"] == 0 and op["bias"] is not None and not op.is_quantized


@rule(
    aten._native_batch_norm_legit_no_training,
    when=lambda op: not _is_folded(op),
    needs=[Need("a model quantized after training, with etnpu", lambda op: not op.is_quantized), _stored_statistics],
    at=Stage.ENCODED,
    otherwise=cpu("QNN's builder folds this batch norm's statistics wrongly"),
    samples=[
        sample(operator.call, (4, 3, 5), layer=_batch_norm(3, affine=affine), modes="fp16") for affine in (True, False)
    ],
)
def batch_norm(op: Op, build: Builder) -> Node:
    """Stock's builder ignores `eps`, and without a bias the mean too. The statistics are folded first."""
    factor, shift = _as_affine(op)
    values = factor, shift, torch.zeros_like(shift), torch.ones_like(shift)
    return build.update(**{name: build.constant(value, name) for name, value in zip(_STATISTICS, values)}, eps=0.0)


@dataclasses.dataclass(frozen=True)
class _SumOfSquares:
    """`max(factor * sum(x * x, dims) + added, least)`"""

    x: Node
    dims: list[int]
    factor: float
    added: float
    least: float

    @classmethod
    def of(cls, op: Op) -> _SumOfSquares | None:
        """Reads `op` backwards, through views and arithmetic with numbers."""
        factor, added, least = 1.0, 0.0, 0.0
        while op.is_float and not op.is_(aten.sum, aten.mean):
            operand, other = ("other", "self") if op.number("self") is not None else ("self", "other")
            number = op.number("min" if op.is_(aten.clamp) and op["max"] is None else other)
            if op.is_(aten.view_copy, aten.unsqueeze_copy, aten.squeeze_copy):
                pass
            elif number is None or not 0 < number < math.inf:
                return None
            elif op.is_(aten.add):
                added += factor * number
            elif op.is_(aten.clamp, aten.maximum):
                least = max(least, factor * number + added)
            elif op.is_(aten.mul) or (op.is_(aten.div) and operand == "self" and not op.get("rounding_mode")):
                factor *= number if op.is_(aten.mul) else 1 / number
            else:
                return None
            op = op.operand(operand)
        square = op.source if op.is_float else op
        if not (square.is_(aten.mul) and square.is_float and square["self"] is square["other"]):
            return None
        if not is_static(square.value) or not square.rank or not square.value.numel():
            return None
        x = square.source.source if square.source.is_(aten.abs) else square.source
        count = x.value.numel() // op.value.numel() if op.is_(aten.mean) else 1
        return cls(x.node, list(op.get("dim") or range(x.rank)), factor / count, added, least)


def _is_inverse_root(op: Op) -> bool:
    return op.is_(aten.rsqrt) or op.number("exponent") == -0.5


def _is_root_of_squares(op: Op) -> bool:
    is_root = not op.is_(aten.pow) or (op.number("exponent") in (0.5, -0.5) and op.source.shape == op.shape)
    return is_root and op.is_float and _SumOfSquares.of(op.source) is not None


def _written_out_norms(x: Tensor) -> list[Tensor]:
    x = x * 300
    centred = x - x.mean(-1, keepdim=True)
    return [
        centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt(),
        x * (x * x).sum(0).clamp(min=1e-4).rsqrt(),
        F.normalize(x),
        F.cosine_similarity(x, x.flip(0) + x),
        x.std(),
    ]


@rule(
    *(aten.sqrt, aten.rsqrt, aten.pow),
    when=_is_root_of_squares,
    at=Stage.ENCODED,
    otherwise=as_usual(),
    samples=[sample(_written_out_norms, (4, 16), modes="fp16")],
)
def root_of_squares(op: Op, build: Builder) -> Node | None:
    """In fp16, squares overflow from 256 on. A norm is taken of values that are divided by their largest."""
    if (squares := _SumOfSquares.of(op.source)) is None:
        return None
    added, least = (math.sqrt(term / squares.factor) for term in (squares.added, squares.least))
    top = build(aten.amax.default, build(aten.abs.default, squares.x), squares.dims, True)
    count = Op(squares.x).value.numel() // Op(top).value.numel()
    top = build.times(top, math.sqrt(max(1, count / _MOST_SQUARES)))
    top = build(aten.clamp.default, top, max(added, least, _SMALLEST_DIVISOR))

    def scaled_square(value: Node | float) -> Node:
        scaled = build(aten.div.Tensor, value, top)
        return build(aten.mul.Tensor, scaled, scaled)

    total = build(aten.sum.dim_IntList, scaled_square(squares.x), squares.dims, True)
    total = build(aten.add.Tensor, total, scaled_square(added)) if added else total
    total = build(aten.maximum.default, total, scaled_square(least)) if least else total
    root = build(aten.mul.Tensor, build.times(build(aten.sqrt.default, total), math.sqrt(squares.factor)), top)
    return build.reshape(build(aten.div.Tensor, 1.0, root) if _is_inverse_root(op) else root, op.shape)
