"""Reads and writes by position, as lookups along one dim, selects and scatters."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from etnpu._compat.private.torch import tree_map_only
from etnpu.backends.transforms.ops.frames import around, with_batch
from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import Need, static_shapes
from etnpu.backends.transforms.rewrite.samples import integers, masks, positions, sample
from etnpu.backends.transforms.rewrite.tracing import formula, traced
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, is_static, shape_of

aten = torch.ops.aten

LARGEST_TABLE = 1 << 20  # Elements of a result for which a table of sources is stored.
_HAS_A_FORM_FOR_FLOATS = aten.tril, aten.triu, aten.pixel_shuffle, aten.pixel_unshuffle, aten.channel_shuffle
_static_rule = functools.partial(rule, needs=[static_shapes], why=MISSING_FORM.refusal)


def _from_start(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index).reshape(-1)


@_static_rule(aten.take, samples=[sample(torch.take, (3, 4), integers(2, 3, low=-12, high=12))])
@formula
def take(x: Tensor, index: Tensor) -> Tensor:
    """A lookup in the flattened tensor."""
    return x.reshape(-1).index_select(0, _from_start(index, x.numel()))


@rule(
    *(aten.put, aten.index_add, aten.index_copy, aten.index_fill, aten.scatter, aten.scatter_add, aten.scatter_reduce),
    when=lambda op: is_static(index := op.operand("index").value) and not index.numel(),
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x, i: x.put(i, x[0, :0]).tanh(), (3, 4), positions(0, below=3))],
)
def write_to_nowhere(op: Op, build: Builder) -> Node:
    """With an empty index, it is a copy."""
    return build(aten.clone.default, op["self"])


@_static_rule(
    aten.put,
    samples=[
        sample(lambda x, i, s: (x.put(i, s), x.put(i // 9, s, True)), (3, 4), lambda: torch.tensor([0, -2, 5]), (3,))
    ],
)
@formula
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    """A scatter into the flattened tensor."""
    scatter = torch.scatter_add if accumulate else torch.scatter
    return scatter(x.reshape(-1), 0, _from_start(index, x.numel()), source.reshape(-1))


@_static_rule(
    aten.index_add.default,
    aten.index_reduce,
    samples=[
        sample(
            lambda x, i, s: (x.index_add(1, i, s, alpha=2), x.index_reduce(1, i, s, "amax", include_self=False)),
            *((3, 4), positions(5, below=4), (3, 5)),
        )
    ],
)
@formula
def indexed_reduction(
    x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1, reduce: str = "", include_self: bool = True
) -> Tensor:
    """A scatter, with the index spread over the other dims."""
    x, source = around(x, dim), around(source, dim)
    index = index.long().reshape(1, -1, 1).expand(source.shape)
    if reduce:
        return x.scatter_reduce(1, index, source, reduce, include_self=include_self)
    return x.scatter_add(1, index, source if alpha == 1 else source * torch.tensor(alpha).to(source.dtype))


@_static_rule(
    aten.index_fill.int_Scalar,
    aten.index_fill.int_Tensor,
    samples=[sample(lambda x, i: x.index_fill(1, i, -3), (3, 4, 2), integers(2, low=-4, high=4))],
)
@formula
def index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor | float) -> Tensor:
    """A select, by whether any index names the position."""
    x = around(x, dim)
    hits = (_from_start(index, x.shape[1])[:, None] == torch.arange(x.shape[1])[None]).int().sum(0)
    value = value if isinstance(value, Tensor) else torch.tensor(value)
    return torch.where(hits.reshape(1, -1, 1) > 0, value.to(x.dtype), x)


@_static_rule(aten.masked_scatter, samples=[sample(torch.masked_scatter, (3, 4), masks(4), (14,))])
@formula
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor, op: Op) -> Tensor:
    """The mask's running sum says which element of the source each position takes."""
    flags = mask.int().expand(op.shape).reshape(-1)
    taken = source.reshape(-1).index_select(0, (flags.cumsum(0) - 1).clamp(0, source.numel()))
    return torch.where(flags > 0, taken, x.expand(op.shape).reshape(-1))


@_static_rule(
    aten.nonzero_static,
    when=lambda op: op.source.rank,
    samples=[sample(lambda m: m.nonzero_static(size=8, fill_value=-2), masks(3, 4), modes="fp16")],
)
@formula
def nonzero_static(x: Tensor, size: int, fill_value: int) -> Tensor:
    """A search in the running count of the elements that are not zero."""
    counts = (x != 0).int().reshape(1, -1).cumsum(1)
    flat = (counts <= torch.arange(size)[:, None]).int().sum(1, keepdim=True)
    strides = torch.tensor([[math.prod(x.shape[dim + 1 :]) for dim in range(x.dim())]])
    return torch.where(flat < x.numel(), flat // strides % torch.tensor([x.shape]), fill_value)


def _is_plain_reflection(op: Op) -> bool:
    return op["mode"] == "reflect" and len(op["pad"]) < 6 and min(op["pad"]) >= 0 and op.dtype.is_floating_point


@_static_rule(
    aten.pad,
    when=lambda op: _is_plain_reflection(op) and op.rank == len(op["pad"]) // 2 + 1,
    samples=[sample(lambda x: (F.pad(x, (2, 1, 1, 2), "reflect"), F.pad(x[0], (0, 3), "reflect")), (2, 5, 6))],
)
def reflection_without_batch(op: Op, build: Builder) -> Node:
    """A reflection with no batch dim gets one."""
    return with_batch(op, build)


def _is_edge_pad(op: Op) -> bool:
    return op["mode"] != "constant" and not _is_plain_reflection(op)


@_static_rule(
    aten.pad,
    when=_is_edge_pad,
    samples=[
        sample(lambda x: (F.pad(x, (1, 2, 0, -1), "replicate"), F.pad(x, (1, 0, 2, 1, 1, 1), "reflect")), (1, 2, 5, 6))
    ],
)
@formula
def edge_pad(x: Tensor, pad: list[int], mode: str) -> Tensor:
    """Any pad with copies but a plain reflection in 1-d or 2-d is a lookup for each dim."""
    for dim, amounts in zip(reversed(range(x.dim())), zip(pad[::2], pad[1::2])):
        if any(amounts):
            picks = F.pad(torch.arange(x.shape[dim], dtype=torch.float64)[None], amounts, mode)[0].int()
            x = around(x, dim).index_select(1, picks).reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :])
    return x


@_static_rule(
    aten.pad,
    aten.constant_pad_nd,
    when=lambda op: op.dtype == torch.bool and op["value"] not in (None, 0, 1),
    samples=[sample(lambda m: F.pad(m, (1, 1), value=2).int(), masks(3, 2), modes="fp16")],
)
def pad_of_a_mask(op: Op, build: Builder) -> Node:
    """Any value but zero stands for true, and becomes 1."""
    return build.update(value=1)


def _by_table(parts: list[Tensor], sources: Tensor) -> Tensor:
    flat = [part.reshape(-1) for part in parts]
    flat = [flat[0].new_zeros(1), *flat] if (has_zeros := bool(sources.min() == 0)) else flat
    return (torch.cat(flat) if len(flat) > 1 else flat[0]).index_select(0, sources if has_zeros else sources - 1)


@rule(
    *(aten.diag_embed, aten.diag, aten.diagflat, aten.diagonal_scatter, aten.block_diag),
    *(aten.diagonal_copy, *_HAS_A_FORM_FOR_FLOATS),
    when=lambda op: not op.is_(*_HAS_A_FORM_FOR_FLOATS) or not op.dtype.is_floating_point,
    needs=[static_shapes, Need(f"at most {LARGEST_TABLE:,} elements", lambda op: op.value.numel() <= LARGEST_TABLE)],
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x, y: (x.diag_embed(1), x.diagonal_scatter(y), torch.block_diag(x, y), x.diag()), (3, 4), (3,)),
        sample(lambda i: (i.tril(), (i > 0).triu(1)), integers(3, 4), modes="fp16"),
        sample(lambda i: (F.pixel_shuffle(i, 2), F.channel_shuffle(i > 0, 2)), integers(1, 4, 2, 3), modes="fp16"),
    ],
)
def rearrangement(op: Op, build: Builder) -> Any:
    """Each element is a zero or a copy, so it is one lookup. PyTorch's op, run on positions, gives the table."""
    labels, count = {}, 1
    for node in op.node.all_input_nodes:
        size = math.prod(shape_of(node))
        labels[node], count = torch.arange(count, count + size, dtype=torch.float64).view(shape_of(node)), count + size
    args, kwargs = tree_map_only(Node, labels.__getitem__, (op.node.args, op.node.kwargs))
    sources = op.aten(*args, **kwargs).flatten().int()
    return traced(op, build, _by_table, [build.cast(node, op.dtype) for node in labels], sources)
