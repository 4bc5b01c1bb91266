"""Transcendental functions, by formulas with no piece that is infinite or far larger than the result."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import between, distinct, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.op import Op

aten = torch.ops.aten

TINY = 2**-14  # The smallest normal fp16 number.
_SINC_IS_ONE = 2**-7  # Below this, to within 1e-4.
_float_rule = functools.partial(rule, needs=[floats, static_shapes], why=MISSING_FORM.refusal)


def length(a: Tensor, b: Tensor) -> Tensor:
    """sqrt(a² + b²), with no square above 1."""
    size = torch.maximum(a.abs(), b.abs()).clamp(min=TINY)
    a, b = a / size, b / size
    return size * (a * a + b * b).sqrt()


def angle(y: Tensor, x: Tensor) -> Tensor:
    """The arctangent of a ratio of at most 1, mirrored into the right octant."""
    across, up = x.abs(), y.abs()
    turn = (torch.minimum(across, up) / torch.maximum(across, up).clamp(min=TINY)).atan()
    turn = torch.where(up > 0, turn, 0.0)  # Quantized, 0 / 0 is anything.
    turn = torch.where(up > across, math.pi / 2 - turn, turn)
    side = torch.where(y < 0, -1.0, 1.0).to(turn.dtype)  # A fourth choice in a row can crash V68's compiler.
    turn = turn * side
    return torch.where(x < 0, side * math.pi - turn, turn)


def log_of_summed_exps(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a, b) + ((-(a - b).abs()).exp() + 1).log()


@_float_rule(
    *(aten.asin, aten.arcsin, aten.acos, aten.arccos),
    samples=[sample(lambda x: (x.asin(), x.acos()), between(-0.95, 0.95, 3, 8), error=2e-4)],
)
@formula
def arcsine(x: Tensor, op: Op) -> Tensor:
    """Twice the arctangent of the half angle, which stays within ±1."""
    half = (x / (((1 - x) * (1 + x)).sqrt() + 1)).atan()
    return half * 2 if op.is_(aten.asin, aten.arcsin) else half * -2 + math.pi / 2


@_float_rule(
    aten.atan2,
    aten.arctan2,
    samples=[sample(torch.atan2, distinct(3, 8), distinct(8), modes="fp16 16a8w 8a8w", error=1e-4)],
)
@formula
def arctangent_of_two(y: Tensor, other: Tensor) -> Tensor:
    """The smaller operand is divided by the larger, so that the quotient has an encoding."""
    return angle(y, other)


@_float_rule(aten.hypot, samples=[sample(lambda x, y: torch.hypot(x * 300, y * 300), (3, 8), (8,))])
@formula
def hypotenuse(x: Tensor, other: Tensor) -> Tensor:
    """Both are divided by the larger before they are squared."""
    return length(x, other)


@_float_rule(
    *(aten.asinh, aten.arcsinh, aten.acosh, aten.arccosh, aten.atanh, aten.arctanh),
    samples=[
        sample(lambda x: (x.asinh(), x.atanh(), (x + 2).acosh()), between(-0.9, 0.9, 3, 8), error=2e-4),
        sample(lambda x: ((x * 400).asinh(), (x.abs() * 400 + 1).acosh()), (3, 8), modes="fp16"),
    ],
)
@formula
def inverse_hyperbolic(x: Tensor, op: Op) -> Tensor:
    """Logarithms in which nothing cancels or overflows."""
    if op.is_(aten.atanh, aten.arctanh):
        return ((1 + x).log() - (1 - x).log()) * 0.5
    if op.is_(aten.acosh, aten.arccosh):
        return (x + (x - 1).sqrt() * (x + 1).sqrt()).log()
    size = x.abs()
    larger, smaller = size.clamp(min=1), size.clamp(max=1)
    ratio = smaller / larger
    return (larger.log() + (smaller + (ratio * ratio + 1).sqrt()).log()) * x.sign()


@_float_rule(
    aten.logaddexp,
    aten.logaddexp2,
    samples=[sample(lambda x, y: (torch.logaddexp(x * 9, y), torch.logaddexp2(x, y)), (3, 8), (8,))],
)
@formula
def logaddexp(x: Tensor, other: Tensor, op: Op) -> Tensor:
    """The larger, and a correction by their distance."""
    if op.is_(aten.logaddexp):
        return log_of_summed_exps(x, other)
    return log_of_summed_exps(x * math.log(2), other * math.log(2)) * (1 / math.log(2))


@_float_rule(
    aten.logit,
    aten.special_logit,
    samples=[
        sample(lambda x: (x.logit(), (x * 2).logit(0.1)), between(0.1, 0.9, 3, 8)),
        sample(lambda x: x.logit(0.6), distinct(3, 4), whole=False),
    ],
)
@formula
def logit(x: Tensor, eps: float | None) -> Tensor | None:
    """A difference of logarithms. Each side is clamped by itself, since fp16 rounds `1 - eps` to 1."""
    if eps is None or eps < 0:
        return x.log() - (1 - x).log()
    if 0.5 < eps < 1:  # The bounds are crossed. PyTorch then gives two values, and a clamp only one.
        size = math.log(eps / (1 - eps))
        return (x < eps).to(x.dtype) * (2 * size) - size
    return x.clamp(eps, 1 - eps).log() - (1 - x).clamp(eps, 1 - eps).log() if eps <= 0.5 else None


@_float_rule(
    aten.xlogy.Tensor,
    samples=[sample(lambda x, y: torch.xlogy(x.relu(), y * x.relu().sign()), distinct(3, 8), between(1, 4, 8))],
)
@formula
def xlogy(x: Tensor, other: Tensor) -> Tensor:
    """Where `x` is zero, the logarithm is taken of 1."""
    return x * torch.where(x == 0, 1.0, other).log()


@_float_rule(aten.sinc, aten.special_sinc, samples=[sample(lambda x: x.relu().sinc(), distinct(3, 8), error=2e-4)])
@formula
def sinc(x: Tensor) -> Tensor:
    """Near zero it is 1, and the divisor is kept away from zero."""
    size = x.abs()
    turn = size.clamp(min=_SINC_IS_ONE) * math.pi
    return torch.where(size <= _SINC_IS_ONE, 1.0, turn.sin() / turn)


@_float_rule(aten.erfc, aten.special_erfc, samples=[sample(torch.erfc, (3, 8), error=1e-4)])
@formula
def erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)`."""
    return 1 - x.erf()
