"""Rewrites the scatter family into the forms that HTP takes, before annotation and before decomposition."""

from __future__ import annotations

import math

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.qualcomm._passes.functionalize_scatter import functionalize_scatters
from etnpu.backends.qualcomm._passes.matching import is_written_back
from etnpu.backends.qualcomm._passes.scatter_rewriter import (
    LEGACY,
    MAX_RANK,
    QParams,
    Rule,
    Scatter,
    ScatterEmitter,
    rewrite_scatters,
    shape_of,
)
from etnpu.exir.backend.reasons import Cause, Reason, pin_to_cpu
from etnpu.exir.program.provenance import describe

aten = torch.ops.aten

HTP_DTYPES = (torch.float32, torch.float16, torch.int32, torch.int64)
_IDENTITY = {"sum": 0, "prod": 1}
_QUANTIZE_AGAIN = "quantize the model after etnpu.install()"


class NormalizeScatter(PassBase):
    """Leaves functional scatters of rank 1 to 4 that overwrite, add or multiply, or take a maximum or minimum."""

    def call(self, graph_module: GraphModule) -> PassResult:
        modified = functionalize_scatters(graph_module.graph)
        modified |= rewrite_scatters(graph_module, _RULES)
        if modified:
            graph_module.recompile()
        return PassResult(graph_module, modified)


def _drop_empty(scatter: Scatter, emit: ScatterEmitter) -> Node | None:
    return emit(aten.clone.default, scatter.data) if scatter.is_empty() else None


def _refuse_infinite_scale(scatter: Scatter, emit: ScatterEmitter) -> None:
    """No fallback helps: every op that shares the encoding has lost its values."""
    if emit.encoding and not math.isfinite(emit.encoding.scale):
        raise ValueError(
            f"{describe(emit.original)} was calibrated with an infinite value, so its scale is {emit.encoding.scale}. "
            "Quantize the model again after etnpu.install()."
        )


def _refuse_unshared_encodings(scatter: Scatter, emit: ScatterEmitter) -> None:
    """A model quantized without etnpu may have no encoding that holds what the reduction computes."""
    if scatter.reduce is None:
        return
    # A tensor that is written back may have no Q of its own.
    encodings = {QParams.of(operand, "dequantize") for operand in scatter.operands if not is_written_back(operand)}
    if encodings | {emit.encoding} == {None}:
        return
    if emit.original.target in LEGACY or encodings != {emit.encoding}:
        lacks = "its data, source and result do not share an encoding"
    elif scatter.reduce == "mean":
        lacks = "its sum and count have no encoding"
    elif scatter.reduce == "prod" and not scatter.include_self and emit.encoding and not emit.encoding.covers(1):
        lacks = "its encoding cannot hold 1"
    else:
        return
    emit.encoding = None
    pin_to_cpu(emit.original, Reason(Cause.DTYPE, f"{lacks}: {_QUANTIZE_AGAIN}"))


def _replace_legacy_overload(scatter: Scatter, emit: ScatterEmitter) -> Node | None:
    if emit.original.target not in LEGACY:
        return None
    if scatter.has_tensor_source():
        return emit.scatter(scatter)
    return emit.scatter(scatter.but(source=emit.full(scatter.index, scatter.source, scatter.dtype)))


def _trim_source(scatter: Scatter, emit: ScatterEmitter) -> Node | None:
    if not scatter.has_tensor_source() or not scatter.is_static():
        return None
    source = scatter.source
    for dim, (size, wanted) in enumerate(zip(shape_of(source), shape_of(scatter.index) or [1])):
        if size != wanted:
            source = emit(aten.slice.Tensor, source, dim, 0, wanted)
    return None if source is scatter.source else emit.scatter(scatter.but(source=source))


def _widen_bool(scatter: Scatter, emit: ScatterEmitter) -> Node | None:
    if scatter.dtype != torch.bool or not (scatter.has_tensor_source() or scatter.is_static()):
        return None
    source = emit.cast(scatter.source, torch.int32) if scatter.has_tensor_source() else int(bool(scatter.source))
    numbers = emit.scatter(scatter.but(data=emit.cast(scatter.data, torch.int32), source=source))
    return emit(aten.ne.Scalar, numbers, 0)


def _reduce_rank(scatter: Scatter, emit: ScatterEmitter) -> Node | None:
    ranks = {len(shape_of(node)) for node in (scatter.index, *scatter.operands)}
    if not scatter.is_static() or scatter.dtype not in HTP_DTYPES or (min(ranks) > 0 and max(ranks) <= MAX_RANK):
        return None
    if min(ranks) > 0 and scatter.index_spans_data():
        data, index, source = (emit.around_dim(n, scatter.dim) for n in (scatter.data, scatter.index, scatter.source))
        smaller = scatter.but(data=data, dim=1, index=index, source=source)
    else:
        smaller = emit.flattened(scatter)
    return emit.reshape(emit.scatter(smaller), *shape_of(scatter.data))


def _mean_as_sum_over_count(scatter: Scatter, emit: ScatterEmitter) -> Node | None:
    if scatter.reduce != "mean" or scatter.dtype not in HTP_DTYPES:
        return None
    if not scatter.dtype.is_floating_point:
        pin_to_cpu(emit.original, Reason(Cause.DTYPE, "HTP has no exact integer division for an integer mean"))
        return None
    total = scatter.but(reduce="sum")
    count = total.but(data=emit.full(scatter.data, 1, scatter.dtype), source=emit.full(scatter.index, 1, scatter.dtype))
    return emit(aten.div.Tensor, emit.scatter(total), emit.scatter(count))


def _start_from_identity(scatter: Scatter, emit: ScatterEmitter) -> Node | None:
    """Without `include_self`, each slot that the index names is first set to 0 or 1."""
    if scatter.include_self or scatter.reduce not in _IDENTITY or scatter.dtype not in HTP_DTYPES:
        return None
    cleared = emit.scatter(Scatter(scatter.data, scatter.dim, scatter.index, _IDENTITY[scatter.reduce]))
    return emit.scatter(scatter.but(data=cleared, include_self=True))


_RULES: tuple[Rule, ...] = (
    _drop_empty,
    _refuse_infinite_scale,
    _refuse_unshared_encodings,
    _replace_legacy_overload,
    _trim_source,
    _widen_bool,
    _reduce_rank,
    _mean_as_sum_over_count,
    _start_from_identity,
)
