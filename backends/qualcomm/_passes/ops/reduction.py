"""Reductions and scans that QNN has no builder for, or only with their dims spelled out."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etnpu._compat.private.qualcomm import stock
from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule, unfixable
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.ops.statistics import UNSPELLED, dtype_option, has_dims, reduced_dims
from etnpu.backends.transforms.rewrite.rule import Stage, as_usual, cpu, static_shapes
from etnpu.backends.transforms.rewrite.samples import between, distinct, masks, sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import is_dequantize
from etnpu.exir.graph.op import Op

aten = torch.ops.aten


@rule(
    *(aten.sum, aten.mean, aten.prod, aten.amax, aten.amin, aten.any, aten.all),
    when=lambda op: not op.source.rank and op.get("dim") not in UNSPELLED,
    on=Trait.QNN,
    why=STOCK_BUG.crash,
    samples=[sample(lambda x: (x.sum(0), x.amax(-1, True), (x > 0).any(0)), (), modes="fp16", whole=False)],
)
def reduction_of_scalar(op: Op, build: Builder) -> Node:
    """ExecuTorch's runtime aborts on a scalar that is reduced along dim 0. It is given that dim."""
    return build(op.aten, build.reshape(op["self"], [1]), op["dim"], **dtype_option(op))


@rule(
    aten.any,
    aten.all,
    when=lambda op: op.dtype == torch.bool and op.get("dim") not in ([], ()),
    needs=[static_shapes, has_dims],
    why=MISSING_FORM.wrong_values,
    samples=[sample(lambda m: (m.any(), m.all(1), m.any(0, True)), masks(6, 2), modes="fp16")],
)
def any_or_all(op: Op, build: Builder) -> Node:
    """A count, compared with zero."""
    source = build.cast(op["self"], torch.bool)
    counted = build.cast(source if op.is_(aten.any) else build(aten.logical_not.default, source), torch.int32)
    count = build(aten.sum.dim_IntList, counted, reduced_dims(op), op.get("keepdim", False))
    return build(aten.ne.Tensor if op.is_(aten.any) else aten.eq.Tensor, count, 0)


@rule(
    aten.max.dim,
    aten.min.dim,
    at=Stage.EDGE,
    on=Trait.QNN,
    otherwise=cpu("QNN's builder crashes on the indices of a maximum or minimum"),
    why=STOCK_BUG.crash,
    samples=[sample(lambda x: (*x.max(1), x.min(-1, True).indices), distinct(2, 3, 4), modes="fp16")],
)
def extreme_with_indices(op: Op, build: Builder) -> list[Node | None]:
    """The indices of `x.max(dim)` crash stock's builder. It becomes `amax` and `argmax`."""
    values, indices = (aten.amax, aten.argmax) if op.is_(aten.max) else (aten.amin, aten.argmin)
    parts = (values.default, [op["dim"]]), (indices.default, op["dim"])
    return [build(part, op["self"], dim, op["keepdim"]) if op.uses(i) else None for i, (part, dim) in enumerate(parts)]


@unfixable(
    *(aten.cdist, aten._cdist_forward, aten.pdist, aten._pdist_forward),
    otherwise=as_usual(hidden_from=[stock.DecomposeCDist, stock.DecomposePDist]),
    on=Trait.QNN,
    why=STOCK_BUG.exception,
    samples=[sample(lambda x: F.pdist(x.double(), 1), (4, 3), modes="fp16", whole=False)],
)
def other_distance(op: Op) -> bool:
    """Stock knows only the Euclidean distance."""
    return op["p"] != 2


def _sums_8_bits_across(op: Op) -> bool:
    source = op.source.encoding
    return bool(op.encoding and source and source.bits <= 8) and op.rank > 1 and op["dim"] % op.rank != op.rank - 1


@rule(
    aten.cumsum,
    when=_sums_8_bits_across,
    at=Stage.EXPORT,
    otherwise=cpu("in 8 bits, HTP's running sum is right only along the last dim"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: (x.cumsum(1), x.cumsum(-2), x[0, 0].cumsum(0)), (1, 2, 5, 7), modes="8a8w")],
)
def running_sum_in_8_bits(op: Op, build: Builder) -> Node:
    """HTP's is right only along the last dim, so the dim is permuted there."""
    order = list(range(op.rank))
    order[op["dim"]], order[-1] = order[-1], order[op["dim"]]
    moved = build.encode(build(aten.permute.default, op["self"], order), op.source.encoding)
    summed = build.encode(build.again(self=moved, dim=op.rank - 1), op.encoding)
    return build(aten.clone.default, build(aten.permute.default, summed, order), memory_format=torch.contiguous_format)


@unfixable(
    aten.cumsum,
    otherwise=cpu("HTP's 8-bit running sum overflows beyond 256 terms: quantize it to 16 bits"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: x.tanh().cumsum(-1), between(1, 2, 2, 600), modes="8a8w", whole=False, tolerance=0.03)],
)
def long_running_sum_in_8_bits(op: Op) -> bool:
    """It adds the codes up in 16 bits, which hold 256 of them."""
    source = op.source.encoding
    return bool(source and source.bits <= 8 and op.rank) and statically_known_true(op.shape[op["dim"]] > 256)


def _plain_dims(op: Op) -> list[int]:
    return [dim % op.source.rank for dim in reduced_dims(op)] if op.source.rank else []


def _dims_that_count(op: Op) -> list[int]:
    return [dim for dim in _plain_dims(op) if op.source.shape[dim] > 1]


@rule(
    *(aten.amax, aten.amin, aten.sum.dim_IntList, aten.mean.dim),
    when=lambda op: op.is_quantized and _dims_that_count(op) != _plain_dims(op),
    at=Stage.LAID_OUT,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda x, y, z: (x.amin([1, 2]), y.amax([0, 1], True), y.mean([1, -1]), z[7:].amax(1, True)),
            *((4, 1, 1), (2, 1, 2, 2), (9, 1)),
            modes="8a8w 16a8w",
        ),
    ],
)
def reduction_over_unit_dims(op: Op, build: Builder) -> Node:
    """Quantized, HTP may reduce the wrong dims if one has size 1. Those are left out."""
    counted, source = _dims_that_count(op), op.source
    if not counted:
        with build.encoded(op.encoding):
            return build.reshape(build(aten._to_copy.default, source.node, dtype=op.dtype), op.shape)
    if op["keepdim"]:
        return build.update(dim=counted)
    left = [dim for dim in range(source.rank) if dim in counted or dim not in _plain_dims(op)]
    with build.encoded(source.encoding):
        squeezed = build.reshape(source.node, [source.shape[dim] for dim in left])
    return build.update(self=squeezed, dim=[left.index(dim) for dim in counted])


@unfixable(
    *(aten.amax, aten.amin, aten.sum, aten.mean),
    otherwise=cpu("HTP's compiler reduces a quantized constant wrongly"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(lambda fc, x: (fc.weight.min(), fc(x)), (2, 1), layer=lambda: nn.Linear(1, 8), modes="8a8w", whole=False)
    ],
)
def reduction_of_quantized_constant(op: Op) -> bool:
    """One that is an output is not folded, and HTP's compiler gets it wrong."""
    return is_dequantize(op.source.node) and op.source.source.is_weight
