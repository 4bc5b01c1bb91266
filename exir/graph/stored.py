"""Which values of a program are weights, state or inputs, and turning tensor attributes into lifted weights."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument
from torch.fx import Graph, GraphModule, Node

from etnpu._compat.private.torch import detect_fake_mode_from_gm

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


class Stored:
    """Sorts the values that a graph starts from into weights, state and inputs, each in constant time.

    A weight never changes. State is stored too, and the program writes to it. Both may be read by `get_attr`, or be
    placeholders named in the signature of `program`, which may be an earlier form of `module`, as in an edge pass.
    A graph with in-place ops has writes that no signature shows: `is_written` finds those, as `Aliases.writes` does.
    """

    def __init__(
        self,
        module: GraphModule,
        program: ExportedProgram | None = None,
        is_written: Callable[[Node], object] = lambda _: False,
    ) -> None:
        self._module, self._program, self.is_written = module, program, is_written
        inputs = program.graph_signature.input_specs if program else []
        outputs = program.graph_signature.output_specs if program else []
        self._specs = {spec.arg.name: spec for spec in inputs}
        self._mutated = {spec.target for spec in outputs if spec.kind in _MUTATIONS}

    @classmethod
    def of(cls, program: ExportedProgram, is_written: Callable[[Node], object] = lambda _: False) -> Stored:
        return cls(program.graph_module, program, is_written)

    def is_weight(self, node: Node) -> bool:
        """The body of a branch or of a delegate counts too."""
        return self._is_stored(node) and not self._changes(node)

    def is_state(self, node: Node) -> bool:
        return self._is_stored(node) and self._changes(node)

    def is_input(self, node: Node) -> bool:
        return node.op == "placeholder" and not self._is_stored(node)

    def name(self, node: Node) -> str | None:
        """The path of a weight or of state in the model, such as `layers.0.weight`."""
        if node.op == "get_attr":
            return str(node.target)
        spec = self._spec(node)
        return spec.target if spec and spec.kind in _STORED else None

    def tensor(self, node: Node) -> torch.Tensor | None:
        """A weight's value or the first value of state. None for any other node."""
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(node.graph.owning_module or self._module)
        elif self._program and (name := self.name(node)):
            value = (self._program.state_dict if name in self._program.state_dict else self._program.constants).get(
                name
            )
        else:
            value = self._lifted_later(node)
        return value if isinstance(value, torch.Tensor) else None

    def replace(self, node: Node, tensor: torch.Tensor) -> None:
        """Gives a weight or state another tensor, and leaves the old one as it is. The caller mends the fake value."""
        if isinstance(old := self.tensor(node), torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, old.requires_grad)
        name = str(self.name(node))
        if node.op == "get_attr":
            path, _, attribute = name.rpartition(".")
            setattr((node.graph.owning_module or self._module).get_submodule(path), attribute, tensor)
        elif self._program:
            (self._program.state_dict if name in self._program.state_dict else self._program.constants)[name] = tensor

    def _is_stored(self, node: Node) -> bool:
        return self.name(node) is not None or self._lifted_later(node) is not None

    def _changes(self, node: Node) -> bool:
        return self.name(node) in self._mutated or bool(self.is_written(node))

    def _spec(self, node: Node) -> InputSpec | None:
        """A nested graph's placeholders are its operands, whatever their names."""
        is_nested = node.graph.owning_module is not self._module and node.graph in self._nested_graphs
        return self._specs.get(node.name) if node.op == "placeholder" and not is_nested else None

    def _lifted_later(self, node: Node) -> torch.Tensor | None:
        """A constant that was lifted after the signature was written carries its own value."""
        is_unknown = node.op == "placeholder" and self._spec(node) is None
        return getattr(node.meta.get("val"), "constant", None) if is_unknown else None

    @functools.cached_property
    def _nested_graphs(self) -> set[Graph]:
        return {module.graph for module in list(self._module.modules())[1:] if isinstance(module, GraphModule)}


def user_inputs(program: ExportedProgram) -> list[Node]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def _user_positions(program: ExportedProgram) -> list[int]:
    return [at for at, spec in enumerate(program.graph_signature.output_specs) if spec.kind == OutputKind.USER_OUTPUT]


def user_results(program: ExportedProgram) -> list[Any]:
    results: Any = program.graph.output_node().args[0]
    return [results[at] for at in _user_positions(program)]


def set_user_result(program: ExportedProgram, index: int, node: Node) -> None:
    output: Any = program.graph.output_node()
    position, results = _user_positions(program)[index], list(output.args[0])
    results[position] = node
    output.args = (tuple(results),)
    program.graph_signature.output_specs[position].arg = TensorArgument(node.name)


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
    fake_mode = detect_fake_mode_from_gm(program.graph_module)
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
