"""Pointwise ops and reductions of floats."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from etnpu.backends.arm._passes.ops.registry import Profile, rule, unfixable
from etnpu.backends.transforms.ops.frames import reshaped, shape_around
from etnpu.backends.transforms.rewrite.rule import Stage, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import between, distinct, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, is_static, is_tensor, shape_of
from etnpu.exir.graph.reasons import Cause

aten = torch.ops.aten


@unfixable(
    otherwise=cpu("TOSA has no empty tensors", Cause.SHAPE),
    why=STOCK_BUG.crash,
    samples=[sample(lambda x: (x[:, :0] @ x[:0] + 1, x.split([3, 0])[0]), (3, 4), modes="tosa-fp", whole=False)],
)
def empty_tensor(op: Op) -> bool:
    """An empty operand or result aborts, or makes an invalid graph."""
    return any(is_static(tensor) and not tensor.numel() for tensor in op.tensors)


@rule(
    aten.log1p,
    needs=[floats],
    when=lambda op: not op.source.is_quantized,
    at=Stage.EDGE,
    on=Profile.FP,
    otherwise=cpu("stock's series for log1p is wrong below zero"),
    why=STOCK_BUG.wrong_values,
    samples=[sample(lambda x: (x.log1p(), (x * 1e-9).log1p()), between(-0.99, 3, 32), modes="tosa-fp")],
)
def log1p(op: Op, build: Builder) -> Node:
    """Stock uses a short series for all negative numbers. It is `log(1 + x)`, corrected for what the sum lost."""
    x = op["self"]
    whole = build(aten.add.Scalar, x, 1.0)
    kept = build(aten.sub.Scalar, whole, 1.0)
    corrected = build(aten.mul.Tensor, build(aten.log.default, whole), build(aten.div.Tensor, x, kept))
    is_exact = build(aten.eq.Tensor, kept, x)
    result = build(aten.where.self, is_exact, build(aten.log.default, whole), corrected)
    return build(aten.where.self, build(aten.eq.Scalar, kept, 0.0), x, result)


@rule(
    aten.cosine_similarity,
    when=lambda op: op["dim"] != 1,
    needs=[floats, static_shapes],
    at=Stage.ANNOTATION,
    why=STOCK_BUG.wrong_values,
    samples=[sample(lambda x, y: F.cosine_similarity(x, x + y, dim=2), (2, 4, 8), (8,), modes="tosa-int")],
)
def cosine_similarity_along_a_dim(op: Op, build: Builder) -> Node:
    """The quantizer always compares along dim 1. The tensors are viewed so that the op's dim is that one."""
    shape = list(torch.broadcast_shapes(shape_of(op["x1"]), shape_of(op["x2"])))

    def folded(x: Node) -> Node:
        x = x if shape_of(x) == shape else build(aten.expand.default, x, shape)
        return build.reshape(x, shape_around(shape, op["dim"]))

    return reshaped(op, build, x1=folded(op["x1"]), x2=folded(op["x2"]), dim=1)


@rule(
    aten.max.dim,
    aten.min.dim,
    when=lambda op: op.uses(1) and op.dtype.is_floating_point,
    at=Stage.ANNOTATION,
    why=STOCK_BUG.exception,
    samples=[sample(lambda x: (*x.max(1), *x.min(0, True)), distinct(3, 4), modes="tosa-int", whole=False)],
)
def extreme_and_its_position(op: Op, build: Builder) -> list[Node]:
    """The quantizer aborts if the positions are read. They get an op of their own."""
    value, position = (aten.amax, aten.argmax) if op.is_(aten.max) else (aten.amin, aten.argmin)
    x, dim, keeps = op.args
    return [build(value.default, x, [dim], keeps), build(position.default, x, dim, keeps)]


@rule(
    aten.clamp_min.default,
    aten.clamp_max.default,
    when=lambda op: not is_tensor(op.args[1]),
    needs=[floats],
    at=Stage.ANNOTATION,
    why=STOCK_BUG.refusal,
    samples=[sample(lambda x: (F.normalize(x), x.clamp_max(0.5)), (4, 8), modes="tosa-int")],
)
def one_sided_clamp(op: Op, build: Builder) -> Node:
    """The quantizer leaves these in float, as in `normalize`. They are a `clamp`."""
    return build(aten.clamp.default, op["self"], op.get("min"), op.get("max"))


@rule(
    aten.hypot,
    when=lambda op: op.is_float,
    needs=[floats, static_shapes],
    at=Stage.ANNOTATION,
    why=MISSING_FORM.wrong_values,
    samples=[sample(lambda x, y: torch.hypot(x.relu(), y.relu()), distinct(3, 8), distinct(8), modes="tosa-int")],
)
@formula
def quantized_hypotenuse(x: Tensor, other: Tensor) -> Tensor:
    """A division is a product with a reciprocal, which no encoding holds near zero. So the squares are not scaled."""
    return (x * x + other * other).sqrt()


@rule(
    aten.pairwise_distance,
    when=lambda op: op["p"] == 2,
    needs=[floats, static_shapes],
    at=Stage.ANNOTATION,
    why=MISSING_FORM.refusal,
    samples=[sample(F.pairwise_distance, (4, 8), (4, 8), modes="u55")],
)
@formula
def euclidean_distance(x: Tensor, x2: Tensor, eps: float) -> Tensor:
    """The quantizer leaves it in float. It is the root of a sum of squares."""
    gaps = x - x2 + eps
    return (gaps * gaps).sum(-1).sqrt()


@rule(
    aten.expand_as.default,
    needs=[static_shapes],
    at=Stage.ANNOTATION,
    why=STOCK_BUG.refusal,
    samples=[sample(lambda x: x[:, :1].expand_as(x) * x, (4, 8), modes="tosa-int")],
)
def expand_as(op: Op, build: Builder) -> Node:
    """The quantizer leaves it in float. It is an `expand`."""
    return build(aten.expand.default, op["self"], op.shape)


@rule(
    aten.neg.default,
    needs=[floats],
    at=Stage.ANNOTATION,
    why=STOCK_BUG.wrong_values,
    samples=[sample(lambda x: -F.avg_pool2d(x, 3, 1, 1), (1, 2, 9, 4), modes="tosa-int")],
)
def quantized_negation(op: Op, build: Builder) -> Node:
    """TOSA's keeps its operand's scale, whichever the quantizer gave its result. It is a product with -1."""
    return build.times(op["self"], -1)
