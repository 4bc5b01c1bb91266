"""Lowers the reductions that HTP's ScatterElements lacks. It runs after quantization, as they depend on the type.

sum, prod in fp16         flattened, for ScatterNd                            linear in the index
amax in 8 bits, int32     native                                              linear
amin in 8 bits, int32     -amax(-x)                                           linear
amax, amin otherwise      compare, select and reduce, up to DENSE_LIMIT       dense
"""

from __future__ import annotations

import math

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.qualcomm._passes.normalize_scatter import HTP_DTYPES
from etnpu.backends.qualcomm._passes.scatter_rewriter import Rule, Scatter, ScatterEmitter, rewrite_scatters, shape_of
from etnpu.exir.backend.reasons import Cause, Reason, pin_to_cpu
from etnpu.exir.program.provenance import get_note, set_note

aten = torch.ops.aten

DENSE_LIMIT = 2**22  # elements of the comparison
_TERMS_PER_SUM = 128  # An fp16 sum drifts as it grows, and stops counting ones at 2,048.
_PARTIAL_SUMS_PER_UPDATE = 4  # Bounds their memory by the size of the index.
_EXTREMES = {"amax": (aten.amax.default, aten.maximum.default), "amin": (aten.amin.default, aten.minimum.default)}
_IS_FLAT = "etnpu_flat_scatter"


class LowerScatterReductions(PassBase):
    """Follows `NormalizeScatter`."""

    def call(self, graph_module: GraphModule) -> PassResult:
        if modified := rewrite_scatters(graph_module, _RULES):
            graph_module.recompile()
        return PassResult(graph_module, modified)


def _is_lowerable(scatter: Scatter) -> bool:
    return scatter.is_static() and scatter.dtype in HTP_DTYPES and scatter.source_fits_index()


def _flatten_float_reduction(scatter: Scatter, emit: ScatterEmitter) -> Node | None:
    in_float = scatter.dtype.is_floating_point and not emit.encoding
    if scatter.reduce not in ("sum", "prod") or not in_float or not _is_lowerable(scatter):
        return None
    shape, index_shape = shape_of(scatter.data), shape_of(scatter.index)
    size, terms = math.prod(shape), index_shape[scatter.dim]
    parts = min(math.ceil(terms / _TERMS_PER_SUM), _PARTIAL_SUMS_PER_UPDATE * math.prod(index_shape) // size)
    if scatter.reduce == "prod" or parts <= 1 or get_note(emit.original, _IS_FLAT):
        return _flat(emit, emit.flattened(scatter), shape) if len(shape) > 1 else None

    # Updates take turns among several zeroed copies of the data, which are added up at the end.
    turn = (torch.arange(terms) % parts).view(terms, *[1] * (len(shape) - scatter.dim - 1))
    flat = emit.flattened(scatter, extra_offsets=turn * size)
    zeros = emit(aten.full.default, [parts * size], 0, dtype=scatter.dtype)
    total = emit(aten.sum.dim_IntList, _flat(emit, flat.but(data=zeros), [parts, size]), [0])
    return emit.reshape(emit(aten.add.Tensor, flat.data, total), *shape)


def _flat(emit: ScatterEmitter, scatter: Scatter, shape: list[int]) -> Node:
    node = emit.scatter(scatter)
    set_note(node, _IS_FLAT, True)
    return emit.reshape(node, *shape)


def _lower_extreme(scatter: Scatter, emit: ScatterEmitter) -> Node | None:
    if scatter.reduce not in _EXTREMES or not _is_lowerable(scatter):
        return None
    in_8_bits = emit.encoding and emit.encoding.quant_max - emit.encoding.quant_min <= 255
    if scatter.dtype.is_floating_point and not in_8_bits:
        return _dense_extreme(scatter, emit)
    if not scatter.include_self:
        return emit.scatter(scatter.but(data=_any_update(scatter, emit), include_self=True))
    if scatter.reduce == "amax":
        return None
    encoding = emit.encoding
    emit.encoding = encoding and encoding.negated()
    data, source = (_mirror(operand, emit) for operand in scatter.operands)
    mirrored = emit.scatter(scatter.but(data=data, source=source, reduce="amax"))
    emit.encoding = encoding
    return _mirror(mirrored, emit)


def _mirror(node: Node, emit: ScatterEmitter) -> Node:
    """Reverses the order of values. For integers that is `-1 - x`, which cannot overflow."""
    if node.meta["val"].is_floating_point():
        return emit(aten.neg.default, node)
    return emit(aten.sub.Tensor, emit.full(node, -1, node.meta["val"].dtype), node)


def _any_update(scatter: Scatter, emit: ScatterEmitter) -> Node:
    """Puts one of its updates in each named slot. Whichever it is, it cannot change their extreme."""
    return emit.scatter(scatter.but(reduce=None, include_self=True))


def _dense_extreme(scatter: Scatter, emit: ScatterEmitter) -> Node | None:
    """Compares each update's index with every slot, or with every other update's if those are fewer."""
    shape, index_shape = shape_of(scatter.data), shape_of(scatter.index)
    slots, updates = shape[scatter.dim], index_shape[scatter.dim]
    by_slot = slots < updates and scatter.index_spans_data()
    width = slots if by_slot else updates
    if (cost := math.prod(index_shape) * width) > DENSE_LIMIT:
        detail = f"{scatter.reduce} in fp16 or 16 bits needs {cost:,} comparisons, over the limit of {DENSE_LIMIT:,}"
        pin_to_cpu(emit.original, Reason(Cause.SIZE_LIMIT, detail))
        return None

    outer, inner = math.prod(index_shape[: scatter.dim]), math.prod(index_shape[scatter.dim + 1 :])
    down, across = (outer, updates, 1, inner), (outer, 1, width, inner)
    index = emit.cast(scatter.index, torch.int32)
    if by_slot:
        names = emit.constant(torch.arange(slots, dtype=torch.int32).view(1, 1, slots, 1), "slots")
        neutral = scatter.data if scatter.include_self else _any_update(scatter, emit)
    else:
        names, neutral = emit.reshape(index, *across), scatter.source
    reduce, combine = _EXTREMES[str(scatter.reduce)]
    hits = emit(aten.eq.Tensor, emit.reshape(index, *down), names)
    chosen = emit(aten.where.self, hits, emit.reshape(scatter.source, *down), emit.reshape(neutral, *across))
    result = emit.reshape(emit(reduce, chosen, [1], True), *(shape if by_slot else index_shape))
    if not by_slot:
        # Updates that name one slot now hold one value, so their order does not matter.
        result = _any_update(scatter.but(source=result), emit)
    return emit(combine, result, scatter.data) if scatter.include_self else result


_RULES: tuple[Rule, ...] = (_flatten_float_reduction, _lower_extreme)
