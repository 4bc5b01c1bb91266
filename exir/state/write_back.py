"""Makes a lowered method's writes to its buffers cheap and safe, before exir adds its own whole copies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from etnpu._compat.private.exir import exir_ops
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.reasons import record_reason
from etnpu.exir.state.buffers import results, set_new_values, set_results, state
from etnpu.exir.state.row_writes import STORES_STATE, WRITE_ROWS, RowWrite, as_row_write, row_writes, rows_shape

aten = exir_ops.edge.aten


def write_back(program: ExportedProgram) -> None:
    """Edits `program`, in which no `write_rows` is left."""
    buffers = {buffer.node: buffer.name for buffer in state(program)}
    output = program.graph.output_node()

    @functools.cache
    def kept(value: Any) -> Any:
        """A value that no write changes, however late it is read."""
        return _add(output, aten.clone.default, value) if _is_view_of(value, buffers) else value

    def result(spec: OutputSpec, value: Any) -> Any:
        if spec.kind != OutputKind.BUFFER_MUTATION or value.name not in program.graph_signature.inputs_to_buffers:
            return kept(value)
        # exir takes any buffer, even one that never changes, for this one after a write in place, and stores nothing.
        return value if buffers.get(value) == spec.target else _add(output, aten.clone.default, value)

    pairs = [(spec, result(spec, value)) for spec, value in results(program)]
    # exir lists the copies that it adds first, whatever the signature says, and then returns outputs by position.
    set_results(program, sorted(pairs, key=lambda pair: pair[0].kind != OutputKind.USER_INPUT_MUTATION))

    for call in program.graph.find_nodes(op="call_function", target=WRITE_ROWS):
        writes = row_writes(call)
        call.args = ()  # It no longer counts as a reader.
        twins = {node: _functional_twin(node, own) for node, own in writes.items()}
        safe = {node: [RowWrite(w.dim, kept(w.index), kept(w.rows)) for w in own] for node, own in writes.items()}
        positive = functools.cache(functools.partial(_positive, output))
        new_values = {}
        for node, own in safe.items():
            if twin := twins[node]:
                new = _put(twin, node, writes[node][0], functools.partial(_positive, twin))
                twin.replace_all_uses_with(new)
            else:
                new = functools.reduce(lambda old, write: _put(output, old, write, positive), own, node)
            new_values[buffers[node]] = new
        set_new_values(program, new_values)
    program.graph.eliminate_dead_code()
    set_results(program, results(program))


def _is_view_of(value: Any, buffers: Collection[Node]) -> bool:
    """exir turns `view_copy` into a view."""
    while isinstance(value, Node) and value.target is aten.view_copy.default:
        value = value.args[0]
    return isinstance(value, Node) and value in buffers


def _functional_twin(buffer: Node, writes: list[RowWrite]) -> Node | None:
    """The op that computes the whole new value on the CPU, if it is all that reads the old one."""
    twin = next(iter(buffer.users), None)
    is_twin = twin and len(buffer.users) == 1 and twin.args[0] is buffer and [as_row_write(twin)] == writes
    return twin if is_twin else None


def _put(anchor: Node, buffer: Node, write: RowWrite, positive: Callable[[Node, int], Node]) -> Node:
    """ExecuTorch's in-place kernel takes one index of rank 1 with no negative entry, and does not broadcast."""
    old, rows = buffer.meta["val"], write.rows
    shape = rows_shape(old, write.dim, write.index.meta["val"])
    if not statically_known_true(sym_eq(rows.meta["val"].shape, shape)):
        sizes = [
            size if isinstance(size, int) else _add(anchor, torch.ops.aten.sym_size.int, write.index, 0)
            for size in shape
        ]
        is_whole = statically_known_true(rows.meta["val"].numel() == shape.numel())
        rows = _add(anchor, aten.view_copy.default if is_whole else aten.expand_copy.default, rows, sizes)
    index = positive(write.index, old.shape[write.dim])
    return _add(anchor, aten.index_put_.default, buffer, [*[None] * write.dim, index], rows)


def _positive(anchor: Node, index: Node, size: int) -> Node:
    """An entry that is out of range stays so, and fails the call."""
    if index.meta["val"].dim() == 0:
        index = _add(anchor, aten.view_copy.default, index, [1])
    is_negative = _add(anchor, aten.lt.Scalar, index, 0)
    return _add(anchor, aten.where.self, is_negative, _add(anchor, aten.add.Scalar, index, size), index)


def _add(anchor: Node, op: Any, *args: Any) -> Node:
    node = Builder(anchor).verbatim(op, args, {})
    record_reason(node, STORES_STATE)
    return node
