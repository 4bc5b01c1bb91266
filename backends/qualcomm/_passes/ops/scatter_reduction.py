"""The reductions that HTP's ScatterElements lacks. They run after quantization, as they depend on the type."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.scatter import held_types, scatter_rule, static_sizes
from etnpu.backends.qualcomm.builders.scatter_form import Scatter
from etnpu.backends.transforms.rewrite.rule import Need, Stage
from etnpu.backends.transforms.rewrite.samples import between, integers, positions, sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import is_dequantize, is_quantize
from etnpu.exir.graph.op import Op, dtype_of, shape_of
from etnpu.exir.graph.reasons import Cause, Reason, pin_to_cpu

aten = torch.ops.aten

DENSE_LIMIT = 2**22  # elements of the comparison
COARSEST_FACTOR_STEP = 1 / 32
_TERMS_PER_SUM = 128  # An fp16 sum drifts as it grows, and stops counting ones at 2,048.
_PARTIAL_SUMS_PER_UPDATE = 4  # Bounds their memory by the size of the index.
_EXTREMES = {"amax": (aten.amax.default, aten.maximum.default), "amin": (aten.amin.default, aten.minimum.default)}
_OPERANDS = (3, 4), positions(3, 5, below=4), (3, 5)

_reduction_rule = functools.partial(
    scatter_rule,
    at=Stage.EXPORT,
    needs=[
        static_sizes,
        held_types,
        Need("a source of the index's shape", lambda op: Scatter.of(op).source_fits_index()),
    ],
)


def _unrounded(node: Node) -> Node:
    """An operand as it was before it got the encoding that it shares."""
    source = Op(node).source.source if is_dequantize(node) and is_quantize(node.args[0]) else Op(node)
    return source.source.node if source.is_(aten.clone) else source.node


@_reduction_rule(
    when=lambda op: op.get("reduce") == "prod" and op.encoding and op.encoding.scale > COARSEST_FACTOR_STEP,
    why=MISSING_FORM.wrong_values,
    samples=[
        sample(
            lambda x, i, s: x.scatter_reduce(1, i, s, "prod"),
            *(between(2, 3, 2, 3), positions(2, 12, below=1), between(2, 3, 2, 12)),
            modes="16a8w",
            whole=False,
        )
    ],
)
def wide_quantized_product(op: Op, build: Builder) -> Node:
    """Factors and products share an encoding. Where its step is over 1/32, the factors go to the CPU unrounded."""
    with build.encoded(None):
        product = build.again(self=_unrounded(op["self"]), src=_unrounded(op["src"]))
    pin_to_cpu(product, Reason(Cause.DTYPE, "no one encoding holds both these factors and their products"))
    return product


def _partial_sums(scatter: Scatter) -> int:
    updates, size = math.prod(shape_of(scatter.index)), math.prod(shape_of(scatter.data))
    parts = math.ceil(shape_of(scatter.index)[scatter.dim] / _TERMS_PER_SUM)
    return min(parts, _PARTIAL_SUMS_PER_UPDATE * updates // size)


@_reduction_rule(
    when=lambda op: op.is_float and Scatter.of(op).reduce == "sum" and _partial_sums(Scatter.of(op)) > 1,
    why=MISSING_FORM.wrong_values,
    samples=[
        sample(
            lambda x, i, s: x.scatter_add(1, i, s),
            *((2, 3), positions(2, 3000, below=1), lambda: torch.ones(2, 3000)),
            modes="fp16",
        )
    ],
)
def long_float_sum(op: Op, build: Builder) -> Node:
    """An fp16 sum stops counting at 2,048. Updates take turns among several partial sums."""
    scatter = Scatter.of(op)
    parts, size, terms = _partial_sums(scatter), op.value.numel(), shape_of(scatter.index)[scatter.dim]
    turn = (torch.arange(terms) % parts).view(terms, *[1] * (op.rank - scatter.dim - 1))
    flat = scatter.flattened(build, extra_offsets=turn * size)
    zeros = build(aten.full.default, [parts * size], 0, dtype=op.dtype)
    total = build(aten.sum.dim_IntList, build.reshape(flat.but(data=zeros).built(build), [parts, size]), [0])
    return build.reshape(build(aten.add.Tensor, flat.data, total), op.shape)


@_reduction_rule(
    when=lambda op: op.is_float and Scatter.of(op).reduce in ("sum", "prod") and op.rank > 1,
    samples=[
        sample(lambda x, i, s: (x.scatter_add(1, i, s), x.scatter_reduce(1, i, s, "prod")), *_OPERANDS, modes="fp16")
    ],
)
def float_sum_or_product(op: Op, build: Builder) -> Node:
    """Only ScatterNd has these in fp16, so the tensors are flattened."""
    return build.reshape(Scatter.of(op).flattened(build).built(build), op.shape)


def _has_native_maximum(op: Op) -> bool:
    return not op.dtype.is_floating_point or bool(op.encoding and op.encoding.bits <= 8)


def _any_update(scatter: Scatter, build: Builder) -> Node:
    """Puts one of its updates in each named slot. Whichever it is, it cannot change their extreme."""
    return scatter.but(reduce=None, include_self=True).built(build)


def _extremes(**options: Any) -> Callable[..., list[Tensor]]:
    return lambda x, i, s: [x.scatter_reduce(1, i, s, reduce, **options) for reduce in _EXTREMES]


@_reduction_rule(
    when=lambda op: op.get("reduce") in _EXTREMES and not _has_native_maximum(op),
    samples=[sample(_extremes(), *_OPERANDS), sample(_extremes(include_self=False), (3, 8), *_OPERANDS[1:])],
)
def dense_extreme(op: Op, build: Builder) -> Node | Reason:
    """In fp16 and 16 bits, each index is compared with every slot, or with every other index if those are fewer.

    Beyond 2²² comparisons it runs on the CPU.
    """
    scatter = Scatter.of(op)
    index_shape = shape_of(scatter.index)
    slots, updates = op.shape[scatter.dim], index_shape[scatter.dim]
    by_slot = slots < updates and scatter.index_spans_data()
    width = slots if by_slot else updates
    if (cost := math.prod(index_shape) * width) > DENSE_LIMIT:
        detail = f"{scatter.reduce} in fp16 or 16 bits needs {cost:,} comparisons, over the limit of {DENSE_LIMIT:,}"
        return Reason(Cause.SIZE_LIMIT, detail)

    outer, inner = math.prod(index_shape[: scatter.dim]), math.prod(index_shape[scatter.dim + 1 :])
    down, across = (outer, updates, 1, inner), (outer, 1, width, inner)
    index = build.cast(scatter.index, torch.int32)
    if by_slot:
        names = build.constant(torch.arange(slots, dtype=torch.int32).view(1, 1, slots, 1), "slots")
        neutral = scatter.data if scatter.include_self else _any_update(scatter, build)
    else:
        names, neutral = build.reshape(index, across), scatter.source
    reduce, combine = _EXTREMES[op["reduce"]]
    hits = build(aten.eq.Tensor, build.reshape(index, down), names)
    chosen = build(aten.where.self, hits, build.reshape(scatter.source, down), build.reshape(neutral, across))
    result = build.reshape(build(reduce, chosen, [1], True), op.shape if by_slot else index_shape)
    if not by_slot:
        # Updates that name one slot now hold one value, so their order does not matter.
        result = _any_update(scatter.but(source=result), build)
    return build(combine, result, scatter.data) if scatter.include_self else result


@_reduction_rule(
    when=lambda op: op.get("reduce") in _EXTREMES and not op["include_self"] and _has_native_maximum(op),
    samples=[sample(_extremes(include_self=False), *_OPERANDS, modes="8a8w")],
)
def extreme_without_self(op: Op, build: Builder) -> Node:
    """In 8 bits and int32, each named slot first gets one of its updates."""
    scatter = Scatter.of(op)
    return scatter.but(data=_any_update(scatter, build), include_self=True).built(build)


def _mirror(build: Builder, node: Node) -> Node:
    """Reverses the order of values. For integers that is `-1 - x`, which cannot overflow."""
    if dtype_of(node).is_floating_point:
        return build(aten.neg.default, node)
    return build(aten.sub.Tensor, build.full(node, -1, dtype_of(node)), node)


@_reduction_rule(
    when=lambda op: op.get("reduce") == "amin" and op["include_self"] and _has_native_maximum(op),
    samples=[
        sample(_extremes(), *_OPERANDS, modes="8a8w"),
        sample(_extremes(), integers(3, 4), _OPERANDS[1], integers(3, 5), modes="fp16"),
    ],
)
def mirrored_minimum(op: Op, build: Builder) -> Node:
    """In 8 bits and int32, HTP has the maximum, so the minimum is `-amax(-x)`."""
    scatter = Scatter.of(op)
    with build.encoded(op.encoding and op.encoding.negated()):
        data, source = (_mirror(build, operand) for operand in scatter.operands)
        mirrored = scatter.but(data=data, source=source, reduce="amax").built(build)
    return _mirror(build, mirrored)
