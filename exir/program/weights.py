"""Which inputs of a program are weights, and turning tensor attributes into such inputs."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

import torch
from torch._export.utils import _detect_fake_mode_from_gm
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def weight_predicate(program: ExportedProgram) -> Callable[[Node], bool]:
    """Says in constant time whether a node is data that never changes. A mutable buffer is not."""
    signature = program.graph_signature
    mutated = {spec.target for spec in signature.output_specs if spec.target is not None}
    names = {spec.arg.name for spec in signature.input_specs if spec.kind in _STORED and spec.target not in mutated}
    return lambda node: node.op == "get_attr" or (node.op == "placeholder" and node.name in names)


def lift_constants(program: ExportedProgram) -> ExportedProgram:
    """Makes each tensor that the graph reads by `get_attr` a buffer input, in place.

    It stands in for exir's `lift_constant_tensor_pass`, whose names can be those of a user's inputs.
    """
    graph, specs = program.graph, program.graph_signature.input_specs
    inputs = graph.find_nodes(op="placeholder")
    attributes = [(n, operator.attrgetter(n.target)(program.graph_module)) for n in graph.find_nodes(op="get_attr")]
    tensors = [(node, value) for node, value in attributes if isinstance(value, torch.Tensor)]
    if not inputs or not tensors:
        program.graph_module.recompile()  # Callers count on it after their own edits.
        return program

    taken = {*program.state_dict, *program.constants, *(n.name for n in graph.nodes), *(n.target for n in inputs)}
    numbered = (f"_lifted_tensor_constant{i}" for i in itertools.count(len(program.graph_signature.buffers)))
    free_names = (name for name in numbered if name not in taken)
    fake_mode = _detect_fake_mode_from_gm(program.graph_module)
    position = next((i for i, spec in enumerate(specs) if spec.kind == InputKind.USER_INPUT), len(specs))
    previous = inputs[position - 1] if position else None
    lifted = []
    for (attribute, tensor), name in zip(tensors, free_names):
        with graph.inserting_after(previous) if previous else graph.inserting_before(inputs[0]):
            previous = graph.placeholder(name)
        previous.target = previous.name
        value = fake_mode.from_tensor(tensor, static_shapes=True) if fake_mode else tensor
        value.constant = tensor  # type: ignore[attr-defined]
        previous.meta = {**attribute.meta, "val": value}
        attribute.replace_all_uses_with(previous)
        graph.erase_node(attribute)
        program.state_dict[name] = tensor
        lifted.append(InputSpec(InputKind.BUFFER, TensorArgument(previous.name), name, persistent=True))
    program.graph_signature.input_specs = [*specs[:position], *lifted, *specs[position:]]
    program.graph_module.recompile()
    return program
