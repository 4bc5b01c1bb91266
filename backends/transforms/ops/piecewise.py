"""Functions with steps, by comparisons and selects."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import Need, Stage, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import between, distinct, integers, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.op import Op

aten = torch.ops.aten

MOST_DECIMALS = 3
_static_rule = functools.partial(rule, needs=[static_shapes], why=MISSING_FORM.refusal)
_float_rule = functools.partial(rule, needs=[floats, static_shapes], why=MISSING_FORM.refusal)


@_float_rule(
    aten.signbit,
    when=lambda op: op.source.is_float,
    at=Stage.EXPORT,
    samples=[sample(torch.signbit, lambda: torch.tensor([0.0, -0.0, 2.0, -3.0]), modes="fp16")],
)
@formula
def sign_of_zero(x: Tensor) -> Tensor:
    """In floating point, the reciprocal tells -0 from 0."""
    return (x < 0) | (torch.div(1.0, x) < 0)


@_static_rule(
    aten.signbit,
    when=lambda op: not op.source.is_quantized and op.source.dtype != torch.float64,
    samples=[sample(torch.signbit, integers(8), modes="fp16")],
)
@formula
def signbit(x: Tensor) -> Tensor:
    """Integers and quantized values have one zero, so it is `x < 0`."""
    return (x.int() if x.dtype == torch.bool else x) < 0


@_float_rule(aten.copysign, samples=[sample(lambda x, y: (x.copysign(y), x.copysign(-2)), (3, 4), distinct(4))])
@formula
def copysign(x: Tensor, other: Tensor | float) -> Tensor:
    """A select between the size and its negation."""
    size = x.abs()
    if isinstance(other, Tensor):
        return torch.where(other.signbit(), -size, size)
    return -size if math.copysign(1, other) < 0 else size


@_float_rule(
    aten.fmax,
    aten.fmin,
    at=Stage.EXPORT,
    samples=[
        sample(lambda x, y: (x.fmax(y), x.fmin(y)), (3, 4), lambda: torch.tensor([0.5, math.nan, -1, 0]), modes="fp16")
    ],
)
@formula
def extreme_that_skips_nan(x: Tensor, other: Tensor, op: Op) -> Tensor:
    """A maximum or minimum, after each NaN has been replaced with the other operand."""
    x, other = torch.where(x.isnan(), other, x), torch.where(other.isnan(), x, other)
    return torch.maximum(x, other) if op.is_(aten.fmax) else torch.minimum(x, other)


@_static_rule(
    aten.fmax,
    aten.fmin,
    samples=[
        sample(lambda i, j: (i.fmax(j), i.fmin(j)), integers(3, 4), integers(4), modes="fp16"),
        sample(lambda x, y: (x.fmax(y), x.fmin(y)), (3, 4), (4,), modes="8a8w"),
    ],
)
@formula
def extreme_of_numbers(x: Tensor, other: Tensor, op: Op) -> Tensor:
    """Integers and quantized values hold no NaN, so it is a maximum or minimum."""
    return (torch.maximum if op.is_(aten.fmax) else torch.minimum)(x.to(op.dtype), other.to(op.dtype))


@rule(
    aten.round.decimals,
    needs=[
        floats,
        static_shapes,
        Need(f"at most {MOST_DECIMALS} decimals", lambda op: abs(op["decimals"]) <= MOST_DECIMALS),
    ],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: [(x * 3.3).round(decimals=n) for n in (1, 0, -1)], distinct(3, 4))],
)
@formula
def round_to_decimals(x: Tensor, decimals: int) -> Tensor:
    """`round` between two scalings. Only the fraction is scaled up, so that nothing overflows."""
    scale = 10.0 ** abs(decimals)
    if decimals <= 0:
        return (x / scale).round() * scale if decimals else x.round()
    whole = x.floor()
    return whole + ((x - whole) * scale).round() / scale


@_float_rule(aten.frac, samples=[sample(torch.frac, distinct(3, 4))])
@formula
def fraction(x: Tensor) -> Tensor:
    """`x - trunc(x)`."""
    return x - x.trunc()


@_float_rule(
    aten.fmod,
    when=lambda op: op.dtype.is_floating_point,
    samples=[sample(lambda x, y: (x.fmod(y.round()), x.fmod(-2)), distinct(3, 4), between(1, 3, 4))],
)
@formula
def float_fmod(x: Tensor, other: Any) -> Tensor:
    """The remainder of the sizes, with the dividend's sign."""
    size, divisor = x.abs(), abs(other)
    return (size - (size / divisor).floor() * divisor) * x.sign()


@_static_rule(
    aten.heaviside,
    samples=[
        sample(torch.heaviside, distinct(3, 4), (4,)),
        sample(torch.heaviside, integers(3, 4, low=-1, high=2), integers(4), modes="fp16"),
    ],
)
@formula
def heaviside(x: Tensor, values: Tensor) -> Tensor:
    """Two comparisons and a select."""
    if x.dtype == torch.bool:
        return x | values
    return torch.where(x == 0, values, (x > 0).to(x.dtype))


@_float_rule(aten.ldexp, samples=[sample(torch.ldexp, (3, 4), (4,))])
@formula
def ldexp(x: Tensor, other: Tensor) -> Tensor:
    """A product with a power of two."""
    return x * other.exp2()


@_float_rule(aten.rrelu, when=lambda op: not op["training"], samples=[sample(torch.rrelu, (3, 4))])
@formula
def rrelu_at_inference(x: Tensor, lower: float, upper: float) -> Tensor:
    """Outside training, it is a leaky ReLU with the mean of its slopes."""
    return aten.leaky_relu(x, (lower + upper) / 2)
