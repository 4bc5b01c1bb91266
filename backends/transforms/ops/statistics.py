"""Reductions, in terms of sums, means and extremes over dims that are spelled out."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import Need, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op

aten = torch.ops.aten

_WITH_DIMS = {"max": aten.amax.default, "min": aten.amin.default, "sum": aten.sum.dim_IntList, "mean": aten.mean.dim}
UNSPELLED: tuple[object, ...] = (None, [], ())
has_dims = Need("a tensor with dims", lambda op: op.source.rank)


def reduced_dims(op: Op) -> list[int]:
    """The dims that `op` reduces. Empty if its operand is a scalar."""
    dims = op.get("dim")
    return [dims] if isinstance(dims, int) else list(dims or range(op.source.rank))


def dtype_option(op: Op) -> dict[str, Any]:
    return {"dtype": op["dtype"]} if op.get("dtype") else {}


@rule(
    *(aten.max, aten.min, aten.sum, aten.mean),
    when=lambda op: "other" not in op and op.get("dim") in UNSPELLED,
    needs=[has_dims],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: (x.max(), x.min(), x.abs().sum(), x.abs().mean()), (3, 4))],
)
def over_everything(op: Op, build: Builder) -> Node:
    """With no dims given, all are spelled out."""
    return build(_WITH_DIMS[op.name], op["self"], reduced_dims(op), op.get("keepdim", False), **dtype_option(op))


@rule(
    *(aten.std, aten.var, aten.std_mean, aten.var_mean),
    when=lambda op: not op.is_(aten.var.dim, aten.var.correction),
    needs=[floats, has_dims],
    why=MISSING_FORM.refusal,
    samples=[
        sample(
            lambda x: (x.std(-1), x.var(), *torch.var_mean(x, 0, keepdim=True), *torch.std_mean(x, 1, False)), (3, 8)
        )
    ],
)
def spread(op: Op, build: Builder) -> Node | list[Node]:
    """A variance, which stock decomposes, with a root or a mean."""
    source, dims, keepdim = op["self"], reduced_dims(op), op.get("keepdim", False)
    correction = int(op["unbiased"]) if "unbiased" in op else op["correction"]
    result = build(aten.var.correction, source, dims, correction=correction, keepdim=keepdim)
    result = build(aten.sqrt.default, result) if op.is_(aten.std, aten.std_mean) else result
    return result if op.is_(aten.std, aten.var) else [result, build(aten.mean.dim, source, dims, keepdim)]


@rule(
    aten.logsumexp,
    needs=[floats, static_shapes, has_dims],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: (x * 9).logsumexp(-1), (3, 4))],
)
def logsumexp(op: Op, build: Builder) -> Node:
    """The maximum is taken out first, so that nothing overflows."""
    source, dims, limits = op["self"], reduced_dims(op), torch.finfo(op.dtype)
    top = build(aten.clamp.default, build(aten.amax.default, source, dims, True), limits.min, limits.max)
    total = build(aten.sum.dim_IntList, build(aten.exp.default, build(aten.sub.Tensor, source, top)), dims, True)
    return build.reshape(build(aten.add.Tensor, build(aten.log.default, total), top), op.shape)
