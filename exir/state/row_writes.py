"""Takes a write to some rows of a buffer out of the delegates' way, so that only those rows leave a delegate.

Whatever reads the new value still computes it, inside its delegate. One `write_rows` op stores the rows of all buffers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from etnpu._compat.private.exir import exir_ops
from etnpu.exir.graph.arguments import arguments
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.encoding import CROSSES_AS_CODES
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.reasons import Cause, Reason, pin_to_cpu
from etnpu.exir.graph.stored import lift_constants
from etnpu.exir.state.buffers import Buffer, set_new_values, state

aten = exir_ops.edge.aten

STORES_STATE = Reason(Cause.BOUNDARY, "stores the new value of a buffer or an input")
_STORES_ROWS = Reason(Cause.BOUNDARY, "stores the new rows of buffers, in place")
_INDEX_TYPES = (torch.int32, torch.int64)


@torch.library.custom_op("etnpu::write_rows", mutates_args=())
def _write_rows(
    buffers: Sequence[torch.Tensor],
    owners: Sequence[int],
    dims: Sequence[int],
    indices: Sequence[torch.Tensor],
    rows: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """The buffers after some writes. Each puts `rows[i]` at `indices[i]` along `dims[i]` of `buffers[owners[i]]`."""
    new = [buffer.clone() for buffer in buffers]
    for owner, dim, index, values in zip(owners, dims, indices, rows):
        store_rows(new[owner], dim, index, values)
    return new


def store_rows(buffer: torch.Tensor, dim: int, index: torch.Tensor, rows: torch.Tensor) -> None:
    shape = rows_shape(buffer, dim, index)
    place: Any = (*[slice(None)] * dim, index.reshape(-1))
    fitted = rows.reshape(shape) if rows.numel() == shape.numel() else rows
    dtype = torch.int16 if buffer.dtype == torch.uint16 else buffer.dtype  # torch cannot index the former.
    buffer.view(dtype)[place] = fitted.view(dtype)


_write_rows.register_fake(lambda buffers, *_: [torch.empty_like(buffer) for buffer in buffers])
WRITE_ROWS = exir_ops.edge.etnpu.write_rows.default


class RowWrite(NamedTuple):
    dim: int
    index: Any  # A node, or the range of a slice.
    rows: Node


def rows_shape(buffer: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Size:
    return torch.Size((*buffer.shape[:dim], index.numel(), *buffer.shape[dim + 1 :]))


def row_writes(call: Node) -> dict[Node, list[RowWrite]]:
    """The writes of a `write_rows` node, for each buffer's placeholder."""
    nodes, *columns = call.args
    writes: dict[Any, list[RowWrite]] = {node: [] for node in nodes}  # type: ignore[union-attr]
    for owner, *write in zip(*columns):
        writes[nodes[owner]].append(RowWrite(*write))  # type: ignore[index]
    return writes


def with_row_writes(program: ExportedProgram) -> ExportedProgram:
    """An edge program whose buffers get their new values from `write_rows` where they can. `program` is not changed."""
    if all(buffer.new_value is buffer.node or _writes(buffer) is None for buffer in state(program)):
        return program
    program = copy_without_weights(program)
    found = {buffer: writes for buffer in state(program) if (writes := _writes(buffer)) is not None}
    written = [buffer for buffer, writes in found.items() if writes]
    new_values = {buffer.name: buffer.node for buffer in found}
    if written:
        build = Builder(program.graph.output_node())
        table = [
            (i, w.dim, build.tensor(w.index, torch.int32), w.rows)
            for i, buffer in enumerate(written)
            for w in found[buffer]
        ]
        call = build(WRITE_ROWS, [buffer.node for buffer in written], *map(list, zip(*table)))
        pin_to_cpu(call, _STORES_ROWS)
        new_values.update(zip((buffer.name for buffer in written), build.results(call)))
    set_new_values(program, new_values)
    program.graph.eliminate_dead_code()
    return lift_constants(program)


def _writes(buffer: Buffer) -> list[RowWrite] | None:
    """The writes that lead from the old value to the new one, in their order. None if anything else is on the way."""
    if CROSSES_AS_CODES in buffer.node.meta:  # Its rows would leave as floats.
        return None
    node: Any = buffer.new_value
    writes: list[RowWrite] = []
    while node is not buffer.node:
        if source := _copied(node):
            node = source
        elif write := as_row_write(node):
            writes.insert(0, write)
            node = node.args[0]
        elif spliced := _spliced(node):
            node, write = spliced
            writes.insert(0, write)
        else:
            return None
    old = buffer.node.meta["val"]
    fits = buffer.first_value.is_contiguous() and all(write.rows.meta["val"].dtype == old.dtype for write in writes)
    return writes if fits or not writes else None


def _copied(node: Node) -> Node | None:
    """The node that has the same value. An NPU's passes narrow int64 to int32, and widen it again at the output."""
    if not is_op(node, torch.ops.aten.copy.default, Kind.COPY | Kind.CAST):
        return None
    source: Any = node.args[1 if node.target is aten.copy.default else 0]
    old, new = source.meta["val"], node.meta["val"]
    keeps_type = old.dtype == new.dtype or (old.dtype in _INDEX_TYPES and new.dtype in _INDEX_TYPES)
    return source if keeps_type and statically_known_true(sym_eq(old.shape, new.shape)) else None


def _spliced(node: Node) -> tuple[Node, RowWrite] | None:
    """A write to a slice, after an NPU's passes: the old value's rows before and after it, joined with the new ones."""
    if node.target is not aten.cat.default or not all(isinstance(size, int) for size in node.meta["val"].shape):
        return None
    parts, shape = arguments(node)["tensors"], node.meta["val"].shape
    dim, start = arguments(node)["dim"] % len(shape), 0
    olds, writes = set(), []
    for part in parts:
        if part.meta["val"].dim() != len(shape):  # An empty tensor, which `cat` ignores.
            return None
        place = range(start, start := start + part.meta["val"].shape[dim])
        cut = arguments(part) if part.target is aten.slice_copy.Tensor and len(part.all_input_nodes) == 1 else None
        is_along = (
            cut
            and cut["dim"] % len(shape) == dim
            and statically_known_true(sym_eq(cut["self"].meta["val"].shape, shape))
        )
        if cut and is_along and range(shape[dim])[cut["start"] : cut["end"] : cut["step"]] == place:
            olds.add(cut["self"])
        else:
            writes.append(RowWrite(dim, place, part))
    return (olds.pop(), writes[0]) if len(olds) == len(writes) == 1 and writes[0].index else None


def as_row_write(node: Node) -> RowWrite | None:
    if node.target not in (aten.index_put.default, aten.slice_scatter.default, aten.select_scatter.default):
        return None
    target, named, shape = node.target, arguments(node), node.meta["val"].shape
    if target is aten.index_put.default:
        given = [(dim, index) for dim, index in enumerate(named["indices"]) if index is not None]
        (dim, index), *others = given
        is_plain = not others and not named["accumulate"] and index.meta["val"].dtype in _INDEX_TYPES
        return RowWrite(dim, index, named["values"]) if is_plain and index.meta["val"].dim() <= 1 else None
    if len(node.all_input_nodes) != 2:  # A bound is known only at run time.
        return None
    dim = named["dim"] % len(shape)
    if target is aten.select_scatter.default:
        named.update(start=named["index"] % shape[dim], end=named["index"] % shape[dim] + 1, step=1)
    index = range(shape[dim])[named["start"] : named["end"] : named["step"]]
    return RowWrite(dim, index, named["src"]) if 0 < len(index) < shape[dim] else None
