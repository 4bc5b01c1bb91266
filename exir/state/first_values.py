"""Gives buffers their first values, in a branch that only the first call takes.

The runtime's own way, a copy when a method is loaded, stores a cache of zeros whole. It would also wipe what another
method has written, since methods are loaded on first use. So no load may touch state that methods share, and its memory
may hold anything: there, a mark that the first call leaves tells whether it has started.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.reasons import Cause, Reason, record_reason
from etnpu.exir.graph.stored import lift_constants
from etnpu.exir.state.buffers import Buffer, buffers, set_new_values

_STARTS_STATE = Reason(Cause.BOUNDARY, "gives buffers their first values, in the first call only")
_STARTED = 0x5E7A_91C3_D04B_68F2  # No fill pattern, small number or address looks like it.
_BROADCAST_TYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_BROADCAST_TYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


@dataclass(frozen=True)
class Start:
    """The branch for some buffers of one method. All are names of its buffers."""

    flag: str
    first_values: dict[str, str]
    mark: str | None  # If there is one, each call computes the flag from it. Otherwise the load must clear the flag.


def without_writes_to_state(stock: Callable[[Any, Node], Any]) -> Callable[[Any, Node], Any]:
    """Extends the constant folding of `convert_pt2e`, which would carry out `buffer.copy_(constant)` once, early."""

    def deduce_value(folder: Any, node: Node) -> Any:
        is_write = node.target is torch.ops.aten.copy_.default and node.args[0] in folder.mutable_buffers
        return folder.unknown_value if is_write else stock(folder, node)

    return deduce_value


def add_start_inputs(program: ExportedProgram, group: Sequence[Buffer], *, is_shared: bool) -> Start:
    """Adds the buffers that the branch will read. Methods that share `group` must share the flag and the mark too."""
    notes = [torch.zeros(1, dtype=torch.bool), *[torch.zeros(1, dtype=torch.int64)] * is_shared]
    values = [compact(buffer.first_value.detach()) for buffer in group]
    values.append(torch.tensor([_STARTED if is_shared else True]))
    attributes = {f"first_value_{i}": value for i, value in enumerate([*values, *notes])}
    build = Builder(program.graph.output_node())
    for name, value in attributes.items():
        build.attribute(name, value)
    lift_constants(program)
    for name in attributes:
        delattr(program.graph_module, name)
    lifted = {id(buffer.first_value): buffer for buffer in buffers(program)}
    added = [lifted[id(note)] for note in notes]
    set_new_values(program, {each.name: each.node for each in added})
    first_values = {buffer.name: lifted[id(value)].name for buffer, value in zip([*group, added[-1]], values)}
    return Start(added[0].name, first_values, added[1].name if is_shared else None)


def compact(value: torch.Tensor) -> torch.Tensor:
    """A tensor that broadcasts to `value`, bit for bit, with no dim along which it only repeats."""
    if not value.is_contiguous() or value.dtype not in _BROADCAST_TYPES:
        return value
    bits = value.reshape(-1).view(torch.uint8).reshape(*value.shape, -1)
    for dim in range(value.dim()):
        if torch.equal(bits, bits.narrow(dim, 0, 1).expand_as(bits)):
            bits, value = bits.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
    return value.clone(memory_format=torch.contiguous_format)


def add_start_branch(module: GraphModule, start: Start, placeholders: dict[str, Node]) -> None:
    """`module` has its memory planned: no pass of exir's would keep a branch that only writes to its operands."""
    operands = [placeholders[name] for pair in start.first_values.items() for name in pair]
    skip, fill = Graph(), Graph()
    skip.output([])
    build = Builder(fill.output([]))
    inputs = [build.input(f"operand_{i}", outer.meta["val"]) for i, outer in enumerate(operands)]
    for buffer, value, outer in zip(inputs[::2], inputs[1::2], operands[::2]):
        copy = build.known(outer.meta["val"], torch.ops.aten.copy_.default, buffer, value)
        copy.meta.update(spec=outer.meta["spec"], stack_trace="")
        record_reason(copy, _STARTS_STATE)

    graph = module.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for late in [node for node in graph.find_nodes(op="placeholder") if node > first]:
        first.prepend(late)  # A pass may have put an op among them.
    build, flag, branches = Builder(graph.output_node(), before=first), placeholders[start.flag], []
    for label, body in (("skip", skip), ("fill", fill)):
        nested = GraphModule(torch.nn.Module(), body)
        nested.meta["non_const_buffer_sizes"] = []
        branches.append(build.attribute(f"{label}_{flag.name}", nested))
    if start.mark:
        marks = placeholders[start.mark], placeholders[start.first_values[start.mark]]
        test = build.known(flag.meta["val"], torch.ops.aten.eq.Tensor_out, *marks, out=flag)
        test.meta.update(spec=flag.meta["spec"], stack_trace="")
        record_reason(test, _STARTS_STATE)
        flag = test
    branch = build.known([], torch.ops.higher_order.cond, flag, *branches, operands)
    branch.meta["spec"] = []
    record_reason(branch, _STARTS_STATE)
