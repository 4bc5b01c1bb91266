"""The buffers of one method, and what makes buffers of two methods the same."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from etnpu.exir.graph.stored import Stored

_SOURCE = "_etnpu_converted_from"


@dataclass(frozen=True, eq=False)
class Buffer:
    node: Node
    name: str
    first_value: torch.Tensor
    new_value: Node | None  # None if the method only reads it.

    def identity(self, by_name: bool = False) -> Hashable:
        """As in eager PyTorch, methods share a buffer if they were exported with the same tensor."""
        return (self.name, *identity_of(self.first_value)[1:]) if by_name else identity_of(self.first_value)


def identity_of(tensor: Any) -> tuple[Hashable, ...]:
    source = getattr(tensor, _SOURCE, tensor)
    return source.data_ptr(), source.shape, source.stride(), tensor.dtype


def note_conversion(source: torch.Tensor, converted: torch.Tensor) -> None:
    """Methods that each convert a buffer to the same type still share it."""
    setattr(converted, _SOURCE, getattr(source, _SOURCE, source))


def buffers(program: ExportedProgram) -> list[Buffer]:
    """Those of a functional program, empty ones apart."""
    stored, names = Stored.of(program), program.graph_signature.inputs_to_buffers
    written = {spec.target: node for spec, node in results(program) if spec.kind == OutputKind.BUFFER_MUTATION}
    values = {node: stored.tensor(node) for node in program.graph.find_nodes(op="placeholder") if node.name in names}
    return [
        Buffer(node, names[node.name], value, written.get(names[node.name]))
        for node, value in values.items()
        if value is not None and value.numel()
    ]


def state(program: ExportedProgram) -> list[Buffer]:
    return [buffer for buffer in buffers(program) if buffer.new_value] if is_stateful(program) else []


def is_stateful(program: ExportedProgram) -> bool:
    return bool(program.graph_signature.buffers_to_mutate)


def results(program: ExportedProgram) -> list[tuple[OutputSpec, Any]]:
    values: Any = program.graph.output_node().args[0]
    return list(zip(program.graph_signature.output_specs, values, strict=True))


def set_results(program: ExportedProgram, pairs: list[tuple[OutputSpec, Any]]) -> None:
    program.graph.output_node().args = (tuple(value for _, value in pairs),)
    program.graph_signature.output_specs = [
        OutputSpec(spec.kind, type(spec.arg)(value.name), spec.target) if isinstance(value, Node) else spec  # type: ignore[call-arg]
        for spec, value in pairs
    ]
    program.graph_module.recompile()


def set_new_values(program: ExportedProgram, new_values: dict[str, Node]) -> None:
    """Makes each node the value that the buffer of that name has after a call."""
    pairs = [(s, v) for s, v in results(program) if s.kind != OutputKind.BUFFER_MUTATION or s.target not in new_values]
    place = next((i for i, (spec, _) in enumerate(pairs) if spec.kind == OutputKind.USER_OUTPUT), len(pairs))
    pairs[place:place] = [
        (OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(node.name), name), node)
        for name, node in new_values.items()
    ]
    set_results(program, pairs)
