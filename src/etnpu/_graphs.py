"""Questions about a program's graph, and parts of it as programs of their own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram, graph_signature as gs
from torch.fx import Node

from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.subprogram import extract, read_by


def producer(node: Node) -> Node:
    """The op that computes a value, which for one of several results is not the getitem."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def delegate_of(call: Any) -> LoweredBackendModule | None:
    if call.target is not executorch_call_delegate:
        return None
    return operator.attrgetter(call.args[0].target)(call.graph.owning_module)


def delegates(program: ExportedProgram) -> Iterator[LoweredBackendModule]:
    return (module for module in program.graph_module.modules() if isinstance(module, LoweredBackendModule))


def delegate_result(node: Any) -> tuple[Node, LoweredBackendModule] | None:
    """For a result of a delegate, the node inside it that computes the result."""
    delegate = delegate_of(producer(node))
    if delegate is None:
        return None
    inner = delegate.original_module
    name = inner.graph_signature.user_outputs[node.args[1]]
    return next(output for output in inner.graph.output_node().all_input_nodes if output.name == name), delegate


def output_nodes(program: ExportedProgram) -> list[Any]:
    return user_outputs(program, program.graph.output_node().args[0])


def is_plumbing(node: Node) -> bool:
    return is_op(node, Kind.CONVERSION) or node.target is operator.getitem


def stored_value(program: ExportedProgram, spec: gs.InputSpec) -> Any:
    return (program.state_dict if spec.target in program.state_dict else program.constants)[spec.target]


def placeholders(program: ExportedProgram) -> dict[Node, gs.InputSpec]:
    return dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))


def user_outputs(program: ExportedProgram, outputs: Sequence[Any]) -> list[Any]:
    """Drops the new values of mutated inputs and buffers, which come first where they are returned at all."""
    return list(outputs[len(outputs) - len(program.graph_signature.user_outputs) :])


def runtime_inputs(program: ExportedProgram) -> list[Node]:
    """The placeholders whose values can change from one run to the next."""
    state = set(program.graph_signature.buffers_to_mutate.values())
    return [
        n for n, spec in placeholders(program).items() if spec.kind == gs.InputKind.USER_INPUT or spec.target in state
    ]


def needed_for(outputs: Sequence[Node], is_given: Callable[[Node], bool]) -> set[Node]:
    """The nodes that `outputs` depend on, back to and including those that are given."""
    needed, stack = set(outputs), list(outputs)
    while stack:
        node = stack.pop()
        if not is_given(node):
            fresh = [source for source in node.all_input_nodes if source not in needed]
            needed.update(fresh)
            stack += fresh
    return needed


def part_for(program: ExportedProgram, outputs: Sequence[Node], given: set[Node]) -> tuple[ExportedProgram, list[Node]]:
    """A program that computes `outputs` from `given` values and weights, and the given nodes that it takes."""
    needed = needed_for(outputs, given.__contains__)
    nodes = [node for node in program.graph.nodes if node in needed and node not in given and node.op != "placeholder"]
    inputs = [node for node in read_by(nodes) if node in given]
    return extract(program, nodes, outputs, lambda node: node not in given), inputs
