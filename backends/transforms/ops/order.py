"""Order statistics by a sort, and searches and counts by comparing everything with everything."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from etnpu.backends.transforms.ops.frames import rows
from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import Need, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import between, distinct, integers, positions, sample
from etnpu.backends.transforms.rewrite.tracing import LARGEST_PIECE, formula, traced
from etnpu.backends.transforms.rewrite.types import ATEN_CASTS
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.builder import Builder, erase_unused
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op, is_integer, is_static
from etnpu.exir.passes import cpu_ordering

aten = torch.ops.aten

LONGEST_AT_RUNTIME_QUANTILES = 64  # fp16 then holds a rank to 1/32.
_static_rule = functools.partial(rule, needs=[static_shapes], why=MISSING_FORM.refusal)


def _comparable(*tensors: Tensor) -> list[Tensor]:
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors), torch.int32)
    return [tensor.to(dtype) for tensor in tensors]


def _count(mask: Tensor, dim: int) -> Tensor:
    return mask.int().sum(dim)


@_static_rule(
    aten.kthvalue.default,
    aten.median.default,
    aten.median.dim,
    when=lambda op: not (op.is_(aten.kthvalue) and is_integer(op.dtype) and op.uses(1)),
    samples=[
        sample(lambda x: (*x.kthvalue(2, 1), *x.median(0, True), x.median()), distinct(4, 5)),
        sample(lambda i: i.median(1), integers(3, 8, low=0, high=3), modes="fp16"),
    ],
)
@formula
def order_statistic(x: Tensor, k: int | None = None, dim: int | None = None) -> Any:
    """One column of a sort."""
    values, order = (x.reshape(1, -1) if dim is None else rows(x, dim)).sort(stable=True)
    place = (values.shape[1] - 1) // 2 if k is None else k - 1
    value = values[:, place : place + 1]
    return value if dim is None else (value, order[:, place : place + 1])


@_static_rule(
    aten.mode.default,
    when=lambda op: not (op.uses(1) and cpu_ordering.is_mode_index_arbitrary(op.source.value, op["dim"])),
    samples=[
        sample(lambda i: (*i.mode(1), *i.float().mode(0)), integers(5, 9, low=0, high=4), modes="fp16"),
        sample(lambda i: i.mode().values, integers(3000), modes="fp16", whole=False),
    ],
)
@formula
def mode(x: Tensor, dim: int) -> Any:
    """The end of the longest run in a sort."""
    if cpu_ordering.is_mode_index_arbitrary(x, dim) and x.numel() * x.shape[dim] > LARGEST_PIECE:
        return [x.double().mode(dim).values]  # The CPU would refuse integers for their index, which is not used.
    values, order = _comparable(rows(x, dim))[0].sort(stable=True)
    counts = _count(values[:, :, None] == values[:, None, :], 2)
    last = counts.argmax(1, keepdim=True) + counts.amax(1, keepdim=True) - 1
    return values.gather(1, last), order.gather(1, last)


@rule(
    aten.quantile,
    needs=[
        floats,
        static_shapes,
        Need(
            f"a number for `q`, or at most {LONGEST_AT_RUNTIME_QUANTILES} elements",
            lambda op: (
                not isinstance(op["q"], Node)
                or (
                    op.source.value.numel()
                    if op["dim"] is None
                    else [*op.source.shape, 1][op["dim"] % (op.source.rank or 1)]
                )
                <= LONGEST_AT_RUNTIME_QUANTILES
            ),
        ),
    ],
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x: (x.quantile(0.3), x.quantile(0.7, 1, interpolation="higher")), (3, 7)),
        sample(lambda x, q: x.quantile(q, 1), (3, 7), between(0, 1, 2), tolerance=0.01),
    ],
)
@formula
def quantile(x: Tensor, q: Tensor | float, dim: int | None, interpolation: str) -> Tensor:
    """A weighted sum of the two nearest columns of a sort."""
    values = (x.reshape(1, -1) if dim is None else rows(x, dim)).sort(-1).values
    size = values.shape[1]
    rank = (q if isinstance(q, Tensor) else torch.tensor(q, dtype=x.dtype)).reshape(-1, 1) * (size - 1)
    if interpolation == "midpoint":
        rank = (rank.floor() + rank.ceil()) * 0.5
    elif interpolation != "linear":
        rank = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}[interpolation](rank)
    if not isinstance(q, Tensor):
        low, high = (values[:, at : at + 1] for at in (math.floor(rank), math.ceil(rank)))
        return low + (high - low) * float(rank % 1) if rank % 1 else low
    return (1 - (rank - torch.arange(size, dtype=x.dtype)).abs()).relu() @ values.transpose(0, 1)


def _places(ordered: Tensor, sought: Tensor, right: bool) -> Tensor:
    ordered, sought = _comparable(ordered.reshape(-1, ordered.shape[-1]), sought)
    sought = sought.reshape(len(ordered), -1)
    if sought.numel() * ordered.shape[1] > LARGEST_PIECE:
        return cpu_ordering.searchsorted(ordered, sought, right=right)
    return _count((operator.le if right else operator.lt)(ordered[:, None, :], sought[:, :, None]), 2)


@_static_rule(
    aten.searchsorted.Tensor,
    aten.bucketize.Tensor,
    samples=[
        sample(lambda x: torch.bucketize(x, torch.tensor([-1.0, 0.0, 0.5])), distinct(3, 4)),
        sample(lambda i, j: torch.searchsorted(i.abs().cumsum(1), j, right=True), *[integers(3, 5)] * 2, modes="fp16"),
    ],
)
@formula
def search(first: Tensor, op: Op, right: bool, side: str | None = None, **others: Tensor) -> Tensor:
    """A count of the smaller elements. Beyond 2²² comparisons, a binary search by gathers."""
    if op.is_(aten.bucketize):
        return _places(others["boundaries"], first, right)
    ordered = first if others["sorter"] is None else first.gather(-1, others["sorter"])
    return _places(ordered, others["self"], right or side == "right")


@_static_rule(
    aten.searchsorted.Scalar,
    aten.bucketize.Scalar,
    samples=[sample(lambda x: torch.searchsorted(x.abs().cumsum(0), 3.1), distinct(8))],
)
def search_for_a_number(op: Op, build: Builder) -> Node:
    """The number becomes a tensor."""
    sought = build.constant(torch.tensor(op["self"]))
    args = (sought if name == "self" else op[name] for name in list(op.arguments)[:2])
    return build(op.aten.overloadpacket.Tensor, *args, **op.node.kwargs)


@_static_rule(
    aten.isin.Tensor_Tensor,
    samples=[
        sample(
            lambda i, j: (torch.isin(i, j), torch.isin(i, j, invert=True)), integers(3, 4), integers(9), modes="fp16"
        )
    ],
)
@formula
def isin(elements: Tensor, test_elements: Tensor, invert: bool) -> Tensor:
    """A count of the equal elements."""
    elements, test_elements = _comparable(elements, test_elements)
    count = _count(elements.reshape(-1, 1) == test_elements.reshape(1, -1), 1)
    return count == 0 if invert else count > 0


def integers_behind(op: Op) -> Node | None:
    """The tensor of integers of which `op` is a cast to float32, which holds them exactly up to 2²⁴."""
    is_cast = op.is_(Kind.CAST) and op.dtype == torch.float32 and is_integer(op.source.dtype)
    return op.source.node if is_cast else None


def _histogram_of_integers(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    candidates = torch.arange(math.ceil(low), math.floor(high) + 1)
    sizes = torch.histc(candidates.float(), bins, low, high).long()
    ends = math.ceil(low) + sizes.cumsum(0)
    x = x.reshape(-1, 1)
    return _count((x >= ends - sizes) & (x < ends), 0)


def _histogram(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    x = x.reshape(-1, 1)
    if low == high:
        low, high = x.amin(0, keepdim=True), x.amax(0, keepdim=True)
        slack = (low == high).to(x.dtype)  # Eager widens an empty range by 1.
        low, high, reached = low - slack, high + slack, None
    else:
        reached = _count(x >= low, 0), _count(x > high, 0)
    inner = _count(x >= low + (high - low) * (torch.arange(1, bins, dtype=x.dtype) / bins), 0) if bins > 1 else None
    first, beyond = reached or (torch.tensor([len(x)]), torch.tensor([0]))
    counts = torch.cat([first, beyond] if inner is None else [first, inner, beyond])
    return counts[:-1] - counts[1:]


@rule(
    aten.histc,
    needs=[floats, static_shapes],
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x: x.histc(4, -2, 2), distinct(3, 8)),
        sample(lambda x: x.histc(5), distinct(3, 8), modes="fp16"),
        sample(
            lambda i: i.float().histc(8, 0, 7).cumsum(0, dtype=torch.int32), positions(40, below=8), modes="fp16 8a8w"
        ),
    ],
)
def histogram(op: Op, build: Builder) -> Any:
    """A count of the elements beyond each edge. Integers that were cast for it are counted as integers."""
    limits, whole = (op["bins"], op["min"], op["max"]), integers_behind(op.source)
    if whole is not None and 0 < op["max"] - op["min"] < LARGEST_PIECE:
        return traced(op, build, _histogram_of_integers, whole, *limits)
    return traced(op, build, _histogram, op["self"], *limits)


@rule(
    *(aten.cumsum, aten.sum, *ATEN_CASTS),
    when=lambda op: is_integer(op.dtype) and integers_behind(op.source) is not None,
    needs=[static_shapes],
    why=MISSING_FORM.wrong_values,
    samples=[sample(lambda i: (i * 999).float().cumsum(0, dtype=torch.int32), integers(8), modes="fp16 8a8w")],
)
def integers_through_floats(op: Op, build: Builder) -> Node:
    """Integers that are cast to floats and back stay integers, which fp16 and an encoding would round."""
    whole: Any = integers_behind(op.source)
    return build.update(self=build.cast(whole, op.dtype))


def _known_length(op: Op) -> int | None:
    """That of a `bincount` whose length is asserted, or of which only the first `minlength` are read."""
    size = op.shape[0]
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size)
    readers = [Op(user) for user in op.node.users if not is_op(user, aten.sym_size)]
    is_cut = all(
        each.is_(aten.slice) and 0 <= (each["start"] or 0) < (each["end"] or 0) <= op["minlength"] for each in readers
    )
    return op["minlength"] if is_cut else None


def _size_checks(node: Node) -> list[Node] | None:
    """The asserts on a tensor's size, or None if anything else reads the size."""
    pending, checks = [user for user in node.users if is_op(user, aten.sym_size)], []
    while pending:
        each = pending.pop()
        if is_op(each, aten._assert_scalar, aten.sym_constrain_range_for_size):
            checks.append(each)
        elif each.op == "output" or isinstance(each.meta.get("val"), Tensor):
            return None
        pending += each.users
    return list(dict.fromkeys(checks))


@rule(
    aten.bincount,
    needs=[
        Need("`[:minlength]` after it, or a `torch._check` of its length", _known_length),
        Need("no other use of its length", lambda op: _size_checks(op.node) is not None),
        Need(
            f"a static shape, and at most {LARGEST_PIECE:,} comparisons",
            lambda op: (
                is_static(op.source.value) and 0 < op.source.shape[0] * (_known_length(op) or 0) <= LARGEST_PIECE
            ),
        ),
    ],
    why=MISSING_FORM.refusal,
    samples=[
        sample(
            lambda i, w: (i.bincount(minlength=6)[:6], i.bincount(w, minlength=4)[:4]), positions(20, below=5), (20,)
        )
    ],
)
def bincount(op: Op, build: Builder) -> Node:
    """With a known length, it is a comparison with each bin, and a sum."""
    bins = build.constant(torch.arange(_known_length(op) or 0))
    hits = build(aten.eq.Tensor, build(aten.unsqueeze.default, op["self"], 1), bins)
    if op["weights"] is None:
        terms = build.cast(hits, torch.int32)
    else:
        terms = build(aten.where.self, hits, build(aten.unsqueeze.default, op["weights"], 1), 0)
    for check in _size_checks(op.node) or ():
        operands = check.all_input_nodes
        build.graph.erase_node(check)
        erase_unused(build.graph, operands)
    return build.cast(build(aten.sum.dim_IntList, terms, [0]), op.dtype)
