"""Leaves scatters of rank 1 to 4 that overwrite, add or multiply, or take a maximum or minimum."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule
from etnpu.backends.qualcomm.builders.scatter_form import CANONICAL, HTP_DTYPES, LEGACY, MAX_RANK, Scatter, unique_index
from etnpu.backends.transforms.ops.frames import shape_around
from etnpu.backends.transforms.rewrite.rule import Need, Stage, cpu
from etnpu.backends.transforms.rewrite.samples import masks, positions, sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.aliases import is_written_back
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.kinds import is_dequantize
from etnpu.exir.graph.op import Op, is_tensor, shape_of
from etnpu.exir.graph.reasons import Cause, Reason

aten = torch.ops.aten

# The builder declines every form that the rules have left.
scatter_rule = functools.partial(rule, *CANONICAL, *LEGACY, keeps_encoding=True, why=MISSING_FORM.refusal)
static_sizes = Need("static shapes", lambda op: Scatter.of(op).is_static())
held_types = Need("floats, int32 or int64", lambda op: op.dtype in HTP_DTYPES)

_IDENTITY = {"sum": 0, "prod": 1}
_OPERANDS = (3, 4), positions(3, 5, below=4), (3, 5)


@scatter_rule(
    when=lambda op: Scatter.of(op).is_empty(),
    samples=[sample(lambda x, i: x.scatter(1, i[:, :0], 2.0).tanh(), (3, 4), positions(3, 2, below=4), modes="fp16")],
)
def empty_scatter(op: Op, build: Builder) -> Node:
    """With an empty index, it is a copy."""
    return build(aten.clone.default, op["self"])


def _what_its_encoding_lacks(op: Op) -> str | None:
    scatter, own = Scatter.of(op), op.encoding
    # A tensor that is written back may have no Q of its own.
    read = {Encoding.of(n) if is_dequantize(n) else None for n in scatter.operands if not is_written_back(n)}
    if scatter.reduce is None or read | {own} == {None}:
        return None
    if op.is_(*LEGACY) or read != {own}:
        return "its data, source and result do not share an encoding"
    if scatter.reduce == "mean":
        return "its sum and count have no encoding"
    if scatter.reduce == "prod" and not scatter.include_self and own and not own.covers(1):
        return "its encoding cannot hold 1"
    return None


@scatter_rule(
    when=_what_its_encoding_lacks,
    at=Stage.EXPORT,
    why=STOCK_BUG.wrong_values,
    samples=[
        sample(
            lambda x, i, s: x.scatter_reduce(1, i, s, "mean"),
            *_OPERANDS,
            modes="16a8w",
            whole=False,
            quantized_by_stock=True,
        )
    ],
)
def scatter_quantized_by_stock(op: Op, build: Builder) -> Reason:
    """In a model quantized without etnpu, no encoding may hold what a reduction computes. It then runs on the CPU."""
    return Reason(Cause.DTYPE, f"{_what_its_encoding_lacks(op)}: quantize the model after etnpu.install()")


@scatter_rule(
    when=lambda op: op.is_(*LEGACY),
    samples=[
        sample(lambda x, i, s: (x.scatter(1, i, s, reduce="add"), x.scatter(1, i, 1.5, reduce="add")), *_OPERANDS)
    ],
)
def legacy_scatter(op: Op, build: Builder) -> Node:
    """`scatter(reduce=...)` becomes `scatter_add` or `scatter_reduce`."""
    scatter = Scatter.of(op)
    source = scatter.source if scatter.has_tensor_source() else build.full(scatter.index, scatter.source, op.dtype)
    return scatter.but(source=source).built(build)


def _excess(scatter: Scatter) -> list[tuple[int, int]]:
    """Each dim in which the source is larger than the index, and the index's size there."""
    sizes = zip(shape_of(scatter.source) if scatter.has_tensor_source() else (), shape_of(scatter.index) or [1])
    return [(dim, wanted) for dim, (size, wanted) in enumerate(sizes) if size != wanted]


@scatter_rule(
    when=lambda op: _excess(Scatter.of(op)),
    needs=[static_sizes],
    samples=[sample(lambda x, i, s: x.scatter(1, i, s), (3, 4), unique_index(3, 2, below=4), (4, 5))],
)
def oversized_source(op: Op, build: Builder) -> Node:
    """A source that is larger than the index is cut to it."""
    scatter = Scatter.of(op)
    source = scatter.source
    for dim, wanted in _excess(scatter):
        source = build.cut(source, dim, 0, wanted)
    return scatter.but(source=source).built(build)


@scatter_rule(
    when=lambda op: op.dtype == torch.bool and (Scatter.of(op).has_tensor_source() or Scatter.of(op).is_static()),
    samples=[sample(lambda m, i: m.scatter(1, i, True), masks(3, 4), positions(3, 1, below=4), modes="fp16")],
)
def scatter_into_mask(op: Op, build: Builder) -> Node:
    """A mask is scattered as int32."""
    scatter = Scatter.of(op)
    source = build.cast(scatter.source, torch.int32) if scatter.has_tensor_source() else int(bool(scatter.source))
    return build(aten.ne.Tensor, scatter.but(data=build.cast(scatter.data, torch.int32), source=source).built(build), 0)


def _ranks(op: Op) -> set[int]:
    return {tensor.dim() for tensor in op.tensors}


@scatter_rule(
    when=lambda op: min(_ranks(op)) == 0 or max(_ranks(op)) > MAX_RANK,
    needs=[static_sizes, held_types],
    otherwise=cpu("a scatter of rank 5 crashes HTP's compiler", Cause.SHAPE),
    why=QNN_2_51_FAULT.refusal,
    samples=[
        sample(
            lambda x, i: x.scatter(4, i.long(), 2.0), (2, 2, 2, 2, 3), lambda: torch.randint(3, (2, 2, 2, 2, 1)).int()
        )
    ],
)
def scatter_rank(op: Op, build: Builder) -> Node:
    """One of rank 0, or of 5 and more, runs in one dim or in three."""
    scatter = Scatter.of(op)

    def around_dim(node: Any) -> Any:
        return build.reshape(node, shape_around(shape_of(node), scatter.dim)) if is_tensor(node) else node

    if min(_ranks(op)) > 0 and scatter.index_spans_data():
        data, index, source = map(around_dim, (scatter.data, scatter.index, scatter.source))
        smaller = scatter.but(data=data, dim=1, index=index, source=source)
    else:
        smaller = scatter.flattened(build)
    return build.reshape(smaller.built(build), op.shape)


@scatter_rule(
    when=lambda op: Scatter.of(op).reduce == "mean",
    needs=[held_types],
    samples=[sample(lambda x, i, s: x.scatter_reduce(1, i, s, "mean"), *_OPERANDS)],
)
def scatter_mean(op: Op, build: Builder) -> Node | Reason:
    """A mean of floats is a sum over a count."""
    if not op.dtype.is_floating_point:
        return Reason(Cause.DTYPE, "HTP has no exact integer division for an integer mean")
    total = Scatter.of(op).but(reduce="sum")
    count = total.but(data=build.full(total.data, 1, op.dtype), source=build.full(total.index, 1, op.dtype))
    return build(aten.div.Tensor, total.built(build), count.built(build))


@scatter_rule(
    when=lambda op: not op.get("include_self", True) and op["reduce"] in _IDENTITY,
    needs=[held_types],
    samples=[sample(lambda x, i, s: x.scatter_reduce(1, i, s, "sum", include_self=False), *_OPERANDS)],
)
def scatter_without_self(op: Op, build: Builder) -> Node:
    """Without `include_self`, each slot that a sum or a product names is first set to 0 or 1."""
    scatter = Scatter.of(op)
    cleared = Scatter(scatter.data, scatter.dim, scatter.index, _IDENTITY[op["reduce"]]).built(build)
    return scatter.but(data=cleared, include_self=True).built(build)
