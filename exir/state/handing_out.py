"""Turns a lowered method's state into inputs and outputs, for a loader under which methods share no memory."""

from __future__ import annotations

from typing import NamedTuple, cast

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from etnpu._compat.private.exir import exir_ops
from etnpu._compat.private.torch import root_of
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.reasons import cpu_reason, record_reason
from etnpu.exir.state.buffers import Buffer, results, set_results, state
from etnpu.exir.state.row_writes import STORES_STATE, WRITE_ROWS, row_writes

_CLONE = exir_ops.edge.aten.clone.default


class Update(NamedTuple):
    """The output `values` replaces the state, or its rows at the output `positions` along `dim`."""

    values: int
    positions: int | None = None
    dim: int | None = None


class Handed(NamedTuple):
    buffer: Buffer
    input: int | None  # None if the method does not read it.
    updates: tuple[Update, ...]


def hand_out_state(program: ExportedProgram) -> list[Handed]:
    """Edits `program`. The new inputs and outputs follow its own."""
    held, graph, signature = state(program), program.graph, program.graph_signature
    pairs = [(spec, value) for spec, value in results(program) if spec.kind != OutputKind.BUFFER_MUTATION]
    added: dict[Node, int] = {}

    def returned(value: Node) -> int:
        """A constant, such as the positions of a fixed slice, is no tensor of the method's own."""
        if value not in added:
            added[value] = len(pairs)
            own = (
                Builder(graph.output_node()).known(value.meta["val"], _CLONE, value)
                if value.op == "placeholder"
                else value
            )
            record_reason(own, cpu_reason(own) or (STORES_STATE if own is not value else None))
            pairs.append((OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(own.name), None), own))
        return added[value]

    updates = {}
    for buffer in held:
        if store := next((user for user in buffer.node.users if user.target is WRITE_ROWS), None):
            writes = row_writes(store)[buffer.node]
            updates[buffer] = tuple(Update(returned(each.rows), returned(each.index), each.dim) for each in writes)
        else:
            is_kept = buffer.new_value is buffer.node
            updates[buffer] = () if is_kept else (Update(returned(cast(Node, buffer.new_value))),)
    set_results(program, pairs)
    graph.eliminate_dead_code()
    specs, handed = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs)), []
    for buffer in held:
        del specs[buffer.node]
        program.state_dict.pop(buffer.name, None)
        program.constants.pop(buffer.name, None)
        place = sum(spec.kind == InputKind.USER_INPUT for spec in specs.values()) if buffer.node.users else None
        if place is None:
            graph.erase_node(buffer.node)
        else:
            specs[buffer.node] = InputSpec(InputKind.USER_INPUT, TensorArgument(buffer.node.name), None)
        handed.append(Handed(buffer, place, updates[buffer]))
    for node in reversed(specs):
        root_of(graph).append(node)
    signature.input_specs = list(specs.values())
    program.graph_module.recompile()
    return handed
