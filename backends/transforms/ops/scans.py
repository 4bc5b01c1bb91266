"""Products and running values, in a logarithmic number of steps."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from etnpu.backends.transforms.ops.frames import around
from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.ops.transcendental import log_of_summed_exps
from etnpu.backends.transforms.rewrite.rule import floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import between, distinct, integers, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.op import Op
from etnpu.exir.passes.cpu_ordering import scan

aten = torch.ops.aten

_static_rule = functools.partial(rule, needs=[static_shapes], why=MISSING_FORM.refusal)


def _as_numbers(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).int() if dtype == torch.bool else x.to(dtype)


@_static_rule(
    aten.prod.default,
    aten.prod.dim_int,
    samples=[
        sample(lambda x: (x.prod(), x.prod(1), x.prod(0, True)), between(0.5, 1.5, 3, 7), tolerance=0.01),
        sample(lambda i: i.prod(1), integers(3, 5), modes="fp16"),
    ],
)
@formula
def product(x: Tensor, op: Op, dim: int | None = None) -> Tensor:
    """One half is multiplied by the other, until one element is left."""
    x = _as_numbers(around(x.reshape(-1), 0) if dim is None else around(x, dim), op.dtype)
    while (half := x.shape[1] // 2) > 0:
        paired = x[:, :half] * x[:, half : 2 * half]
        x = torch.cat([paired, x[:, 2 * half :]], 1) if x.shape[1] % 2 else paired
    return x


@_static_rule(
    aten.cumprod.default,
    samples=[
        sample(lambda x: (x.cumprod(1), x.cumprod(0)), between(0.5, 1.5, 3, 7)),
        sample(lambda i: i.cumprod(1), integers(3, 5), modes="fp16"),
    ],
)
@formula
def running_product(x: Tensor, dim: int, op: Op) -> Tensor:
    """Each element is multiplied by the one 1, 2, 4, ... places before it."""
    return scan(_as_numbers(around(x, dim), op.dtype), 1, torch.mul)


@rule(
    aten.logcumsumexp.default,
    needs=[floats, static_shapes],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: (x * 9).logcumsumexp(1), (3, 7))],
)
@formula
def running_logsumexp(x: Tensor, dim: int) -> Tensor:
    """Each element is joined by `logaddexp` with the one 1, 2, 4, ... places before it."""
    return scan(around(x, dim), 1, log_of_summed_exps)


@_static_rule(
    aten.cummax.default,
    aten.cummin.default,
    samples=[
        sample(lambda x: (*x.cummax(1), x.cummin(0).values), distinct(3, 7), tolerance=0.03),
        sample(lambda i: (*i.cummin(1), *(i > 0).cummax(0)), integers(3, 9, low=-2, high=3), modes="fp16"),
    ],
)
@formula
def running_extreme(x: Tensor, dim: int, op: Op) -> tuple[Tensor, Tensor]:
    """Each element is compared with the one 1, 2, 4, ... places before it. Of equal values, the latest wins."""
    x, is_max = _as_numbers(around(x, dim), x.dtype), op.is_(aten.cummax)
    places = torch.arange(x.shape[1])
    best, chosen = x, places.view(1, -1, 1).expand(x.shape)
    for bit in range(math.ceil(math.log2(len(places)))):
        earlier = (places - 2**bit).clamp(min=0)
        rival = best.index_select(1, earlier)
        chosen = torch.where(rival > best if is_max else rival < best, chosen.index_select(1, earlier), chosen)
        best = x.gather(1, chosen)  # Read again from `x`, so that all are compared in one encoding.
    return scan(x, 1, torch.maximum if is_max else torch.minimum), chosen
