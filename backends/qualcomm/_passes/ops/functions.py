"""Exponential, logarithmic and trigonometric functions that HTP lacks, or computes too coarsely."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.builders import qnn_constants as qnn_ops
from torch import Tensor
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule
from etnpu.backends.qualcomm.builders.op_sequence import OpSequence
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.rewrite.rule import Stage, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import between, distinct, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.encoding import FP16_MAX
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op, is_tensor

aten = torch.ops.aten

# A fit of erf(x) by tanh(x * (a + b * x**2 + c * x**4)). Its error, 4e-5, is a tenth of fp16's.
_ERF = (1.12814336, 0.10408119, -0.00178650)
_ERF_SATURATES = 3.2
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_SMALL_LOG_RANGE = 256  # The fault was seen up to 41, and not from 100 on.
_PARTS_OF_PI = 3.0, 9 / 64, math.pi - 201 / 64  # fp16 holds multiples of the first two exactly.
_NEAR_ZERO = 1 / 16  # Up to here, each approximation is within 0.14%.
_SECOND_TERMS = {aten.log1p: -0.5, aten.expm1: 0.5}
_OF_SLOPE_ONE = torch.atan, torch.asin, torch.asinh, torch.atanh, torch.log1p, torch.expm1


@rule(
    aten.erf,
    aten.special_erf,
    needs=[floats],
    why=MISSING_FORM.refusal,
    samples=[sample(torch.erf, (3, 4), error=1e-4)],
)
def erf(op: Op, build: Builder) -> Node:
    """A fit by `tanh`, with an error of 4e-5."""
    x = build(aten.clamp.default, op["self"], -_ERF_SATURATES, _ERF_SATURATES)
    square, (a, b, c) = build(aten.mul.Tensor, x, x), _ERF
    slope = build(aten.add.Tensor, build.times(square, c), b)
    slope = build(aten.add.Tensor, build(aten.mul.Tensor, square, slope), a)
    return build(aten.tanh.default, build(aten.mul.Tensor, x, slope))


def _elu_constants(op: Op) -> tuple[float, float, float]:
    if op.is_(aten.selu):
        return _SELU_ALPHA, _SELU_SCALE, 1
    return op["alpha"], op.get("scale", 1), op["input_scale"] if "input_scale" in op else 1 / op["alpha"]


@rule(
    aten.elu,
    aten.selu,
    aten.celu,
    when=lambda op: op.is_(aten.celu) or _elu_constants(op)[1:] != (1, 1),
    needs=[floats],
    otherwise=cpu("QNN's Elu has no scales"),
    on=Trait.QNN,
    why=STOCK_BUG.wrong_values,
    samples=[sample(lambda x: (F.selu(x), F.celu(x, 0.5), aten.elu(x, 0.3, 2.0, 1.5)), (3, 4))],
)
def scaled_elu(op: Op, build: Builder) -> Node:
    """Stock's builder drops the scales of SELU and CELU. They become `relu` and `exp`."""
    (alpha, scale, input_scale), x = _elu_constants(op), op["self"]
    below = build(aten.exp.default, build.times(build(aten.clamp.default, x, None, 0), input_scale))
    below = build.times(build(aten.sub.Tensor, below, 1), alpha)
    above = x if op.source.is_(aten.relu) else build(aten.relu.default, x)  # A second relu crashes the compiler.
    return build.times(build(aten.add.Tensor, above, below), scale)


def _is_tested_for_zero(node: Node) -> bool:
    readers = map(Op, node.users)
    return any(
        op.dtype == torch.bool or (op.is_(Kind.MOVE) and _is_tested_for_zero(op.node))
        for op in readers
        if is_tensor(op.node)
    )


@rule(
    aten.elu,
    when=lambda op: op.is_float and _is_tested_for_zero(op.node),
    needs=[floats],
    at=Stage.EXPORT,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: F.elu(x.relu()) == 0, distinct(4, 2), modes="fp16")],
)
def elu_that_is_compared(op: Op, build: Builder) -> Node:
    """In fp16, its value at 0 is not quite 0. Before a comparison, it becomes `relu` and `exp` too."""
    return scaled_elu(op, build)


def _is_log_of_small_range(op: Op) -> bool:
    source = op.source.encoding
    return bool(op.encoding and source and source.bits > 8 and source.range[1] < _SMALL_LOG_RANGE)


_LOGS = lambda x: [(x * top).log() for top in (0.01, 1, 40)]  # noqa: E731
_WRONG_LOG = cpu("HTP's 16-bit log is wrong where the operand's range is small")


@rule(
    aten.log,
    when=_is_log_of_small_range,
    at=Stage.BUILD,
    on=Trait.FP16,
    otherwise=_WRONG_LOG,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(_LOGS, between(0.1, 1.1, 16), modes="16a8w")],
)
def log_in_float(op: Op, qnn: OpSequence) -> Any:
    """Where the operand's range is under 256, a 16-bit `log` returns one value for all. It is computed in fp16."""
    return qnn.quantized(qnn.step(qnn_ops.OpElementWiseLog, qnn.dequantized(op["self"])))


@rule(
    aten.log,
    when=_is_log_of_small_range,
    at=Stage.EDGE,
    on=Trait.NO_FP16,
    otherwise=_WRONG_LOG,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(_LOGS, between(0.1, 1.1, 16), modes="16a8w", socs="SM7675")],
)
def log_of_stretched(op: Op, build: Builder) -> Node:
    """A 16-bit `log` is wrong on a range under 256. Without fp16, the operand is stretched and the result shifted."""
    source, result = op.source.encoding, op.encoding
    if source is None or result is None:
        raise TypeError("the form has encodings")
    factor = 2 * _SMALL_LOG_RANGE / max(source.range[1], source.scale)
    low, high = (end + math.log(factor) for end in result.range)

    def number(value: float) -> Node:
        return build.encode(build(aten.full.default, [1] * op.rank, value, dtype=op.dtype), source.spanning(0, value))

    stretched = build(aten.mul.Tensor, op["self"], number(factor))
    logs = build(aten.log.default, build.encode(stretched, replace(source, scale=source.scale * factor)))
    return build(aten.sub.Tensor, build.encode(logs, result.spanning(low, high)), number(math.log(factor)))


@rule(
    aten.tan,
    when=lambda op: op.is_float and op.source.is_float,
    needs=[floats, static_shapes],
    at=Stage.EXPORT,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(torch.tan, lambda: torch.arange(-9.0, 10), modes="fp16")],
)
@formula
def tangent(x: Tensor) -> Tensor:
    """HTP's sine and cosine lose bits with each turn, which the quotient magnifies. Whole half-turns go first."""
    turns = (x * (1 / math.pi) + 0.5).floor()  # V68 cannot round in fp16.
    for part in _PARTS_OF_PI:
        x = x - turns * part
    return x.sin() / x.cos()


@rule(
    *(aten.atan, aten.arctan, aten.asinh, aten.arcsinh, aten.atanh, aten.arctanh, *_SECOND_TERMS),
    when=lambda op: op.is_float and op.source.is_float,
    needs=[floats, static_shapes],
    at=Stage.EXPORT,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda x: [function(x * size) for function in _OF_SLOPE_ONE for size in (1e-3, 0.1, 0.9)],
            between(-1, 1, 16),
            modes="fp16",
            error=2e-3,
        )
    ],
)
@formula
def near_zero(x: Tensor, op: Op) -> Tensor:
    """In fp16 these are off by 1e-4 or more however small the result is. Below 1/16, `x` or a simple ratio is used."""
    small, second = x.clamp(-_NEAR_ZERO, _NEAR_ZERO), _SECOND_TERMS.get(op.aten.overloadpacket)
    beyond = op.aten(x) - op.aten(small)  # Exactly zero for a small value. V68 has no `where` in fp16.
    # No product, since SM8350 cannot compile one beside `exp` or `log`.
    return beyond + (small / (small / (-1 / second) + 1) if second else small)


_EXP_IS_ZERO = -32.0  # in fp16
_HARMLESS_POWER = 5  # Up to here, no fp16 number has a power that is small enough for the fault.
_SMALLEST_NORMAL = torch.finfo(torch.float16).tiny


@rule(
    aten.exp,
    when=lambda op: op.is_float,
    at=Stage.DELEGATE,
    otherwise=cpu("HTP's fp16 exp is wrong far below zero"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: (x.exp(), F.softplus(-x)), lambda: torch.tensor([0.5, -100, -300, -5000]), modes="fp16")],
)
def exp_far_below_zero(op: Op, build: Builder) -> Node:
    """In fp16 it gives ±131,008 in bands below -88. The operand is clamped where the result is zero already."""
    return build.update(self=build(aten.clamp.default, op["self"], _EXP_IS_ZERO, FP16_MAX))


def _may_vanish(op: Op) -> bool:
    exponent = op.number("exponent")
    return op.is_float and op.source.is_float and (exponent is None or abs(exponent) > _HARMLESS_POWER)


@rule(
    *(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar),
    when=_may_vanish,
    at=Stage.DELEGATE,
    on=Trait.ROUNDS_FLOATS,
    otherwise=cpu("HTP's fp16 power is wrong far below its smallest number"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda x: (x**20, 2 ** (x - 140), x ** (x + 30)),
            lambda: torch.tensor([0, 1e-3, 0.01, 1, 0.9]),
            modes="fp16",
        )
    ],
)
def power_far_below_one(op: Op, build: Builder) -> Node:
    """`pow` has the same fault. Where the result's logarithm is that low, zero is selected."""

    def number(value: float) -> Node:
        return build(aten.full.default, [1] * op.rank, value, dtype=op.dtype)

    exponent = op["exponent"] if is_tensor(op["exponent"]) else number(op["exponent"])
    size = build(aten.clamp.default, build(aten.abs.default, op["self"]), _SMALLEST_NORMAL, FP16_MAX)
    vanishes = build(
        aten.lt.Tensor, build(aten.mul.Tensor, build(aten.log.default, size), exponent), number(_EXP_IS_ZERO)
    )
    return build(aten.where.self, vanishes, number(0), build.again())


def _multiplies_a_function(op: Op) -> bool:
    factors = map(Op, op.node.all_input_nodes)
    return op.is_float and any(
        factor.is_float and factor.is_(aten.exp, aten.log, aten.sqrt, aten.pow) for factor in factors
    )


@rule(
    aten.mul.Tensor,
    when=_multiplies_a_function,
    needs=[static_shapes],
    at=Stage.ENCODED,
    on=Trait.FLOAT32,
    why=QNN_2_51_FAULT.refusal,
    samples=[
        sample(
            lambda x: (x.relu() * x.exp(), torch.linalg.vector_norm(x, 3.5)),
            distinct(3, 3),
            modes="fp16",
            socs="SM8350",
        )
    ],
)
def product_of_a_function(op: Op, build: Builder) -> Node:
    """A product of an `exp`, a `log`, a root or a power does not compile. It is a division by the reciprocal."""
    return build(aten.div.Tensor, op["self"], build(aten.div.Tensor, 1.0, op["other"]))
