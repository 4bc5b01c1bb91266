"""Indexing by tensors, as the one lookup along one dim that a Gather computes."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.builders.node_visitor import dq_ops
from torch import nn
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.barrier import barrier
from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.ops.frames import reshaped, shape_around
from etnpu.backends.transforms.ops.lookups import (
    from_start,
    holds_positions,
    indices_by_dim,
    may_be_negative,
    with_positions_from_start,
)
from etnpu.backends.transforms.rewrite.rule import Need, Stage, cpu, static_shapes
from etnpu.backends.transforms.rewrite.samples import distinct, integers, positions, sample
from etnpu.backends.transforms.rewrite.tracing import is_known
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, is_static, shape_of

aten = torch.ops.aten

_SHORT_ROWS, _MANY_POSITIONS = (8, 16, 32), 32
_ROW_PIECE = 256  # HTP gathers a longer row in pieces of this many elements, of which the last can be short.


def is_single_lookup(op: Op) -> bool:
    """Whether `op` has just one tensor, last in its list, that holds positions and has a dim."""
    *leading, last = op["indices"]
    return all(each is None for each in leading) and last is not None and holds_positions(last) and Op(last).rank > 0


@rule(
    aten.index,
    aten._unsafe_index,
    when=lambda op: not is_single_lookup(op),
    needs=[
        static_shapes,
        Need(
            "positions, not a mask",
            lambda op: indices_by_dim(op) and all(map(holds_positions, indices_by_dim(op).values())),
        ),
        Need("fewer than 2³¹ elements", lambda op: all(tensor.numel() < 2**31 for tensor in op.tensors)),
        Need("a model quantized with etnpu", lambda op: not op.source.is_quantized),
    ],
    at=Stage.ATEN | Stage.EDGE,
    on=Trait.QNN,
    otherwise=cpu("HTP looks up by one tensor of positions, and these indices cannot be merged"),
    why=STOCK_BUG.refusal,
    samples=[
        sample(
            lambda x, rows, columns: (x[rows, columns], x[:, rows[:, None], columns], x[rows, :, columns]),
            *((4, 4, 4), integers(3, low=-4, high=4), integers(3, low=-4, high=4)),
            modes="fp16 8a8w",
        )
    ],
)
def several_indices(op: Op, build: Builder) -> Node:
    """Stock reads only the last index. `x[rows, columns]` becomes `x.flatten()[rows * width + columns]`."""
    data, indices, shape = op["self"], indices_by_dim(op), op.source.shape
    dims = list(indices)
    others = [dim for dim in range(len(shape)) if dim not in indices]
    # Adjacent indices put their result in their own place. Separated ones put it first.
    before = others[: dims[0]] if dims[-1] - dims[0] < len(dims) else []
    after = others[len(before) :]
    if (order := [*before, *dims, *after]) != sorted(order):
        data = build(aten.permute.default, data, order)
    data = build.reshape(data, [math.prod(shape[dim] for dim in group) for group in (before, dims, after) if group])

    rank = max(Op(index).rank for index in indices.values())
    position: Any = None
    for dim, index in indices.items():
        index = build.reshape(build.cast(index, torch.int64), [*[1] * (rank - Op(index).rank), *shape_of(index)])
        index = from_start(build, index, shape[dim])
        if position is not None:
            index = build(aten.add.Tensor, build(aten.mul.Tensor, position, shape[dim]), index)
        position = index
    flat = build.reshape(position, [math.prod(shape_of(position))])
    return build.reshape(build(aten.index_select.default, data, 1 if before else 0, flat), op.shape)


def _indexed_size(op: Op) -> Any:
    return op.source.shape[len(op["indices"]) - 1]


def _may_misread_positions(op: Op) -> bool:
    if not is_single_lookup(op) or (op.is_edge and op.dtype.is_floating_point):
        return False
    return may_be_negative(op, op["indices"][-1])


@rule(
    aten.index,
    when=_may_misread_positions,
    needs=[Need("a static size of the dim", lambda op: isinstance(_indexed_size(op), int))],
    at=Stage.ANNOTATION | Stage.EDGE,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(lambda x, rows: x.tanh()[:, rows], (4, 4, 4), lambda: torch.tensor([2, -1, -4]), modes="8a8w"),
        sample(
            lambda i, rows: (i[:, rows], (i > 0)[[1, -1]]), integers(4, 4), integers(3, low=-4, high=0), modes="fp16"
        ),
    ],
)
def negative_positions(op: Op, build: Builder) -> Node:
    """Except in fp16, Gather misreads negative positions. They are counted from the start."""
    return with_positions_from_start(op, build)


@rule(
    aten.index_put.default,
    when=lambda op: any(may_be_negative(op, index) for index in indices_by_dim(op).values()),
    needs=[
        static_shapes,
        Need("positions, not a mask", lambda op: all(map(holds_positions, indices_by_dim(op).values()))),
    ],
    at=Stage.EXPORT,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(lambda x, rows, new: aten.index_put(x, [None, rows], new), (2, 5), lambda: torch.tensor([-1, 2]), (2, 2))
    ],
)
def negative_positions_written(op: Op, build: Builder) -> Node:
    """ScatterND misplaces a write to a negative position. It is counted from the start."""
    return with_positions_from_start(op, build)


@rule(
    aten.index_put.default,
    when=lambda op: op["accumulate"] and len(op["indices"]) >= 4,
    needs=[static_shapes, Need("one index, of positions", is_single_lookup)],
    at=Stage.ANNOTATION | Stage.EDGE,
    otherwise=cpu("HTP crashes when it adds at positions of four coordinates"),
    why=QNN_2_51_FAULT.crash,
    samples=[
        sample(
            lambda x, i, y: aten.index_put(x, [None, None, None, i], y, True),
            (3, 5, 8, 4),
            positions(3, below=4),
            (3, 5, 8, 3),
        )
    ],
    keeps_encoding=True,
)
def sum_at_four_coordinates(op: Op, build: Builder) -> Node:
    """An accumulating write to the fourth dim crashes when it runs. The dims before it are merged."""
    *leading, index = op["indices"]
    before, after = op.shape[: len(leading)], op.shape[len(leading) + 1 :]
    written, values = [*before, *shape_of(index), *after], op["values"]
    if shape_of(values) != written:
        values = build(aten.expand.default, values, written)
    values = build.reshape(values, [math.prod(before), *written[len(before) :]])
    return reshaped(op, build, self=[math.prod(before), *op.shape[len(before) :]], indices=[None, index], values=values)


@rule(
    aten.topk,
    aten.sort,
    when=lambda op: op.uses(1),
    at=Stage.EDGE,
    on=Trait.QNN,
    why=STOCK_BUG.wrong_values,
    samples=[sample(lambda x: (*x.topk(2), x.topk(3)[1] + 1, x.argsort(-1, descending=True)), distinct(3, 6))],
)
def positions_of_a_sort(op: Op, build: Builder) -> list[Node]:
    """HTP returns them as int32, which stock lets fill half of an int64 output. They are cast."""
    values, indices = build.results(build.again())
    return [values, build.cast(build.cast(indices, torch.int32), torch.int64)]


def _has_computed_table(op: Op) -> bool:
    table = op.operand("weight")
    return not (table.is_weight or table.is_quantized or table.node.target in dq_ops)


@rule(
    aten.embedding,
    when=_has_computed_table,
    needs=[static_shapes],
    why=STOCK_BUG.refusal,
    samples=[sample(lambda table, i: F.embedding(i, table), (5, 4), positions(2, 3, below=5))],
)
def computed_embedding(op: Op, build: Builder) -> Node:
    """Stock's builder needs a stored table. It becomes `index_select`."""
    flat = build.reshape(op["indices"], [op.operand("indices").value.numel()])
    return build.reshape(build(aten.index_select.default, op["weight"], 0, flat), op.shape)


def _lookup(op: Op) -> tuple[str, int, Op]:
    """The name of a lookup's table, the dim that it reads along, and its positions."""
    if op.is_(aten.embedding):
        return "weight", 0, op.operand("indices")
    if op.is_(aten.index):
        return "self", len(op["indices"]) - 1, Op(op["indices"][-1], op.stored)
    return "self", op["dim"] % op.source.rank, op.operand("index")


def _loses_the_last_row(op: Op) -> bool:
    if op.is_float or not op.source.rank or (op.is_(aten.index) and not is_single_lookup(op)):
        return False
    name, dim, wanted = _lookup(op)
    size = -(-op.encoding.bits // 8) if op.encoding else min(op.dtype.itemsize, 4)
    row_bytes = math.prod(op.operand(name).shape[dim + 1 :]) % _ROW_PIECE * size
    return row_bytes in _SHORT_ROWS and wanted.value.numel() >= _MANY_POSITIONS


def _keeps_its_encoding(op: Op) -> bool:
    table = op.source
    return table.encoding == op.encoding and table.is_quantized == op.is_quantized


@rule(
    *(aten.index_select, aten.index, aten.embedding),
    when=lambda op: all(map(is_static, op.tensors)) and _loses_the_last_row(op),
    needs=[Need("a table with the result's encoding", _keeps_its_encoding)],
    at=Stage.LAID_OUT,
    otherwise=cpu("HTP's lookup loses the last of these short rows"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(lambda x, i: x.tanh()[:, i], (2, 5, 8), positions(40, below=5), modes="16a8w 8a8w"),
        sample(lambda x: x.index_select(1, torch.arange(96) % 32), (3, 32, 8), modes="16a8w"),
        sample(operator.call, positions(2, 20, below=5), layer=lambda: nn.Embedding(5, 16), modes="16a8w 8a8w"),
        sample(lambda x, i: x[i], (20, 528), positions(64, below=20), modes="16a8w 8a8w"),
        sample(lambda i, j: i.index_select(0, j), integers(5, 2), positions(32, below=5), modes="fp16"),
    ],
)
def last_of_short_rows(op: Op, build: Builder) -> Node:
    """Except in fp16, Gather misreads rows of 8, 16 or 32 bytes if it takes 32 or more: the last, and any batch.

    So it does with that much beyond a multiple of 256 elements. The rows become one table, with a spare row at its end.
    """
    name, dim, wanted = _lookup(op)
    table = op.operand(name)
    outer, count, width = shape_around(table.shape, dim)
    places = build.reshape(build.cast(wanted.node, torch.int32), [1, wanted.value.numel()])
    if outer > 1:
        places = build(aten.add.Tensor, places, build.constant(torch.arange(outer, dtype=torch.int32)[:, None] * count))
    places = build.reshape(places, [outer * wanted.value.numel()])
    with build.encoded(table.encoding):
        if table.constant is None:
            rows = build.reshape(table.node, [outer * count, width])
            spare = build.cut(rows, 0, 0, 1)
            rows = build(aten.cat.default, [rows, barrier(build, spare)])  # HTP can fail to compile the bare slice.
        else:
            stored = table.constant.detach().reshape(outer * count, width)
            rows = build.constant(torch.cat([stored, stored[:1]]))
            rows.meta = {**table.node.meta, "val": rows.meta["val"]}
        found = build(aten.index_select.default, rows, 0, places)
    return build.as_original(build(aten.reshape.default, found, op.shape))


_MOST_RUNS = 8


def _runs(op: Op) -> list[range]:
    """The stretches of consecutive positions that a stored index picks."""
    index, runs = op.operand("index").constant, list[range]()
    for at in index.flatten().tolist() if index is not None and is_known(index) else ():
        runs.append(range(runs.pop().start if runs and runs[-1].stop == at else at, at + 1))
    return runs


@rule(
    aten.index_select,
    when=lambda op: op.is_float and 1 < len(_runs(op)) <= _MOST_RUNS,
    needs=[static_shapes],
    at=Stage.EDGE,
    on=Trait.V68,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: F.pad(x, (1,) * 6, "reflect"), (1, 2, 3, 4, 4), modes="fp16", socs="SM8350")],
)
def lookup_by_slices(op: Op, build: Builder) -> Node:
    """It has no fp16 lookup. One of a few stretches, as in a pad with copies, joins slices."""
    (dim,) = op.dims
    return build(aten.cat.default, [build.cut(op["self"], dim, each.start, each.stop) for each in _runs(op)], dim)
