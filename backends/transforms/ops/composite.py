"""Elementwise ops and small products, in terms of simpler ones that a quantizer knows."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch.fx import Node

from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import Need, Stage, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, is_tensor

aten = torch.ops.aten

_SOFTPLUS_IS_LINEAR = 15  # From here on, softplus(x) and x are the same in fp32.
LARGEST_TRIANGLE = 1 << 20  # Elements of the mask that `tril` stores.


def _smooth_relu(build: Builder, x: Node) -> Node:
    """log(1 + exp(x)), with no large intermediate to overflow or to coarsen a quantized range."""
    tail = build(aten.exp.default, build(aten.neg.default, build(aten.abs.default, x)))
    return build(aten.add.Tensor, build(aten.relu.default, x), build(aten.log.default, build(aten.add.Tensor, tail, 1)))


@rule(
    aten.softplus,
    needs=[
        floats,
        Need(
            f"a threshold of {_SOFTPLUS_IS_LINEAR} or more",
            lambda op: op["threshold"] >= _SOFTPLUS_IS_LINEAR and op["beta"],
        ),
    ],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: F.softplus(x * 8, 2), (3, 4))],
)
def softplus(op: Op, build: Builder) -> Node:
    """`relu`, `exp` and `log`, with no large intermediate."""
    return build.times(_smooth_relu(build, build.times(op["self"], op["beta"])), 1 / op["beta"])


@rule(aten.mish, needs=[floats], why=MISSING_FORM.refusal, samples=[sample(F.mish, (3, 4))])
def mish(op: Op, build: Builder) -> Node:
    """A product with the `tanh` of a softplus."""
    return build(aten.mul.Tensor, op["self"], build(aten.tanh.default, _smooth_relu(build, op["self"])))


@rule(aten.log_sigmoid, needs=[floats], why=MISSING_FORM.refusal, samples=[sample(F.logsigmoid, (3, 4))])
def log_sigmoid(op: Op, build: Builder) -> Node:
    """A negated softplus."""
    return build(aten.neg.default, _smooth_relu(build, build(aten.neg.default, op["self"])))


@rule(aten.exp2, needs=[floats], why=MISSING_FORM.refusal, samples=[sample(torch.exp2, (3, 4))])
def exp2(op: Op, build: Builder) -> Node:
    """A scaled `exp`."""
    return build(aten.exp.default, build.times(op["self"], math.log(2)))


@rule(
    *(aten.clamp, aten.clip, aten.clamp_min, aten.clamp_max),
    when=lambda op: is_tensor(op.get("min")) or is_tensor(op.get("max")),
    needs=[floats],
    at=Stage.ATEN | Stage.EDGE,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x, y: (x.clamp(y, y + 1), x.clamp_max(y)), (3, 4), (4,))],
)
def clamp_by_tensors(op: Op, build: Builder) -> Node:
    """Bounds that are tensors become `maximum` and `minimum`."""
    result = op["self"]
    for bound, limit in (("min", aten.maximum.default), ("max", aten.minimum.default)):
        result = result if op.get(bound) is None else build(limit, result, op[bound])
    return result


@rule(
    aten.addcmul,
    aten.addcdiv,
    needs=[floats],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x, y: (x.addcmul(y, y, value=2), x.addcdiv(y, y.abs() + 1)), (3, 4), (3, 4))],
)
def added_product(op: Op, build: Builder) -> Node:
    """A product or a quotient, and a sum."""
    product = build(aten.mul.Tensor if op.is_(aten.addcmul) else aten.div.Tensor, op["tensor1"], op["tensor2"])
    return build(aten.add.Tensor, op["self"], build.times(product, op["value"]))


@rule(aten.lerp, needs=[floats], why=MISSING_FORM.refusal, samples=[sample(lambda x, y: x.lerp(y, 0.3), (3, 4), (4,))])
def lerp(op: Op, build: Builder) -> Node:
    """A difference, a product and a sum."""
    step = build(aten.mul.Tensor, build(aten.sub.Tensor, op["end"], op["self"]), op["weight"])
    return build(aten.add.Tensor, op["self"], step)


@rule(
    aten.baddbmm,
    needs=[floats],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda c, a, b: c.baddbmm(a, b, beta=2, alpha=0.5), (2, 3, 3), (2, 3, 4), (2, 4, 3))],
)
def baddbmm(op: Op, build: Builder) -> Node:
    """`bmm` and a sum."""
    product = build.times(build(aten.bmm.default, op["batch1"], op["batch2"]), op["alpha"])
    return build(aten.add.Tensor, product, build.times(op["self"], op["beta"])) if op["beta"] else product


@rule(aten.outer, needs=[floats], why=MISSING_FORM.refusal, samples=[sample(torch.outer, (3,), (4,))])
def outer(op: Op, build: Builder) -> Node:
    """A product that broadcasts."""
    column, row = (build(aten.unsqueeze.default, vector, dim) for vector, dim in zip(op.args, (1, 0)))
    return build(aten.mul.Tensor, column, row)


@rule(
    aten.tril,
    needs=[
        floats,
        static_shapes,
        Need(
            f"at most {LARGEST_TRIANGLE:,} elements a matrix", lambda op: math.prod(op.shape[-2:]) <= LARGEST_TRIANGLE
        ),
    ],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: x.tril(1), (2, 3, 4))],
)
def lower_triangle(op: Op, build: Builder) -> Node:
    """A select by a stored mask."""
    kept = build.constant(torch.ones(op.shape[-2:], dtype=torch.bool).tril(op["diagonal"]))
    return build(aten.where.self, kept, op["self"], 0)
