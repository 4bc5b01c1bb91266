"""Tests for NaN and infinity. HTP holds both as its largest number, for which its `isnan` is true."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from etnpu.backends.qualcomm._passes.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import Stage, static_shapes
from etnpu.backends.transforms.rewrite.samples import integers, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.encoding import FP16_MAX
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.reasons import Cause, Reason

aten = torch.ops.aten

_INFINITIES = aten.isinf, aten.isposinf, aten.isneginf
_TESTS = aten.isnan, aten.isfinite, *_INFINITIES
_TELLS_THEM_APART = Reason(Cause.DTYPE, "HTP cannot tell a NaN in an input from an infinity")


def _is_input(op: Op) -> bool:
    return op.node.op == "placeholder" and not op.is_weight


@rule(
    *_TESTS,
    aten.nan_to_num,
    when=lambda op: not op.source.is_float,
    needs=[static_shapes],
    at=Stage.EXPORT,
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda i: (i.isinf(), i.isfinite(), i.nan_to_num() + 1), integers(8), modes="fp16"),
        sample(lambda x: torch.where(x.tanh().isnan(), 0.0, x.exp().nan_to_num()), (3, 4), modes="8a8w"),
    ],
)
@formula
def always_finite(x: Tensor, op: Op) -> Tensor:
    """Integers and quantized values are all finite. The tests compare each with itself."""
    if op.is_(aten.nan_to_num):
        return x
    return x == x if op.is_(aten.isfinite) else x != x


def _is_beyond(x: Tensor) -> Tensor:
    """The second test is for a piece that ends up on the CPU."""
    return x.isnan() | (x.abs() == math.inf)


def _masked(x: Tensor) -> Tensor:
    return x.masked_fill(x < 0, -math.inf)


@rule(
    aten.isfinite,
    *_INFINITIES,
    when=lambda op: op.source.is_float,
    needs=[static_shapes],
    at=Stage.EXPORT,
    why=MISSING_FORM.refusal,
    samples=[
        sample(
            lambda x: [test(_masked(x)) for test in (torch.isfinite, torch.isinf, torch.isposinf)], (16,), modes="fp16"
        ),
        sample(torch.isinf, lambda: torch.tensor([1, math.nan, math.inf]), modes="fp16", whole=False),
    ],
)
@formula
def infinity(x: Tensor, op: Op) -> Tensor | Reason:
    """HTP computes no NaN, so what its `isnan` finds is an infinity. An input is tested on the CPU."""
    if op.is_(aten.isfinite):
        return ~_is_beyond(x)
    if _is_input(op.source):
        return _TELLS_THEM_APART
    return _is_beyond(x) if op.is_(aten.isinf) else _is_beyond(x) & (x > 0 if op.is_(aten.isposinf) else x < 0)


@rule(
    aten.nan_to_num,
    when=lambda op: op.source.is_float,
    needs=[static_shapes],
    at=Stage.EXPORT,
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x: (_masked(x).nan_to_num(0, 2, -3), x.nan_to_num(1, 1, 1)), (16,), modes="fp16"),
        sample(lambda x: x.nan_to_num(0, 2), lambda: torch.tensor([1, math.nan, math.inf]), modes="fp16", whole=False),
    ],
)
@formula
def nan_to_num(x: Tensor, nan: float | None, posinf: float | None, neginf: float | None, op: Op) -> Tensor | Reason:
    """A negative infinity gets `neginf`. A positive one may be a NaN, and gets `posinf` if given and otherwise `nan`.

    An input is mended on the CPU, unless all three values are the same.
    """
    nan = nan or 0.0
    if nan == posinf == neginf:
        return torch.where(_is_beyond(x), nan, x)
    if _is_input(op.source):
        return _TELLS_THEM_APART
    lowest, highest = -FP16_MAX if neginf is None else neginf, nan if posinf is None else posinf
    return torch.where(_is_beyond(x), torch.where(x < 0, torch.tensor(lowest, dtype=x.dtype), highest), x)
