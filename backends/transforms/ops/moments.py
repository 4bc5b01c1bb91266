"""Norms that return their statistics or take them from the batch, and distances."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etnpu.backends.transforms.ops.frames import around
from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.ops.statistics import has_dims, reduced_dims
from etnpu.backends.transforms.ops.transcendental import TINY
from etnpu.backends.transforms.rewrite.rule import Need, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import distinct, positions, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.op import Op, is_static

aten = torch.ops.aten

_float_rule = functools.partial(rule, needs=[floats, static_shapes], why=MISSING_FORM.refusal)


def _standardized(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean, and the reciprocal of the deviation."""
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    factor = ((centred * centred).mean(dims, keepdim=True) + eps).rsqrt()
    return centred * factor, mean, factor


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Along the middle one of three dims."""
    x = x if weight is None else x * weight.reshape(1, -1, 1)
    return x if bias is None else x + bias.reshape(1, -1, 1)


@_float_rule(
    aten.native_layer_norm,
    aten.native_group_norm,
    when=lambda op: op.uses(1) or op.uses(2),
    samples=[
        sample(
            lambda x, w: (
                *aten.native_layer_norm(x, [4], w, w, 0.1),
                *aten.native_group_norm(x, w, None, 2, 4, 4, 2, 0.1),
            ),
            *((2, 4, 4), (4,)),
        )
    ],
)
@formula
def norm_with_statistics(x: Tensor, weight: Any, bias: Any, eps: float, op: Op) -> list[Tensor]:
    """Where the mean or the deviation is read too, the norm is written out."""
    if op.is_(aten.native_group_norm):
        result, *statistics = _standardized(x.reshape(op["N"] * op["group"], -1), [1], eps)
        return [affine(result.reshape(op["N"], op["C"], -1), weight, bias), *statistics]
    result, *statistics = _standardized(x.reshape(-1, math.prod(op["normalized_shape"]), 1), [1], eps)
    return [affine(result, weight, bias), *statistics]


@rule(
    aten.batch_norm,
    aten.native_batch_norm,
    when=lambda op: op["training"] and op["running_mean"] is None,
    needs=[floats, Need("a static shape", lambda op: is_static(op.value) and op.value.numel())],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x, w: F.batch_norm(x, None, None, w, w, True), (4, 3, 5), (3,))],
)
@formula
def norm_by_the_batch(x: Tensor, weight: Any, bias: Any, eps: float, op: Op) -> Any:
    """A batch norm with no stored statistics is written out."""
    result, *statistics = _standardized(around(x, 1), [0, 2], eps)
    result = affine(result, weight, bias)
    return result if op.is_(aten.batch_norm) else [result, *statistics]


@rule(
    aten.linalg_vector_norm,
    needs=[floats, has_dims, Need("no `dtype`", lambda op: op["dtype"] in (None, op.source.dtype)), static_shapes],
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x: [torch.linalg.vector_norm(x, p, keepdim=True) for p in (1, 2, math.inf)], (2, 3, 4)),
        sample(lambda x: ((x * 90).norm(5, 1), x.norm(-2, 0), x.relu().norm(0, 1)), distinct(3, 4), tolerance=0.01),
    ],
)
@formula
def vector_norm(x: Tensor, ord: float, op: Op) -> Tensor:
    """A sum of powers. Beyond the usual orders, the values are first divided by the one that dominates."""
    dims = reduced_dims(op)
    if ord == 0:
        return (x != 0).int().sum(dims)
    if ord in (1, 2):
        return x.abs().sum(dims) if ord == 1 else (x * x).sum(dims).sqrt()
    size = x.abs()
    top = size.amax(dims, True) if ord > 0 else size.amin(dims, True)
    if math.isinf(ord):
        return top
    shares = size / top.clamp(min=TINY) if ord > 0 else top.clamp(min=TINY) / size.clamp(min=TINY)
    return (shares ** abs(ord)).sum(dims, True).clamp(min=1) ** (1 / ord) * top


@_float_rule(
    *(aten.cdist, aten._cdist_forward, aten.pdist, aten._pdist_forward),
    when=lambda op: op["p"] != 2,
    samples=[sample(lambda x: (torch.cdist(x, x[1:] * 2, 1), F.pdist(x, math.inf), F.pdist(x, 3)), (4, 3))],
)
@formula
def distances(x: Tensor, p: float, x2: Tensor | None = None) -> Tensor:
    """Any but the Euclidean one is a norm of all the differences."""
    if x2 is None:
        first, second = (x.index_select(0, rows) for rows in torch.triu_indices(len(x), len(x), 1))
    else:
        first, second = x.unsqueeze(-2), x2.unsqueeze(-3)
    return torch.linalg.vector_norm(first - second, p, [-1])


@_float_rule(aten.renorm, when=lambda op: op["maxnorm"] > 0, samples=[sample(lambda x: x.renorm(2, 1, 2), (3, 6, 2))])
@formula
def renorm(x: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """A division by the norm, which is clamped from below."""
    x = around(x, dim)
    return x / (torch.linalg.vector_norm(x, p, [0, 2], True) * (1 / maxnorm)).clamp(min=1)


@rule(
    aten.embedding_renorm.default,
    needs=[static_shapes],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda table, i: F.embedding(i, table * 2, max_norm=3.0), (5, 4), positions(2, 2, below=5))],
)
@formula
def embedding_renorm(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """An embedding's `max_norm` divides the rows that are looked up and too long."""
    hits = (torch.arange(len(table))[:, None] == indices.reshape(1, -1)).int().sum(1, keepdim=True)
    excess = (torch.linalg.vector_norm(table, norm_type, [1], True) * (1 / max_norm)).clamp(min=1)
    return torch.where(hits > 0, table / excess, table)
