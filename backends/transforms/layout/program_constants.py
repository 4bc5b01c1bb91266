"""Reads the constants of a graph and adds new ones, with one update of the program's signature."""

from __future__ import annotations

import dataclasses
import operator

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, OutputSpec, TensorArgument
from torch.fx import GraphModule, Node

from etnpu._compat.private.exir import exir_ops
from etnpu._compat.private.torch import set_signature, tree_leaves
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import set_value
from etnpu.exir.graph.stored import Stored

_GENERATORS = (exir_ops.edge.aten.full.default, exir_ops.edge.aten.arange.start_step)


class ProgramConstants:
    """Without the module's own program, no placeholder is a constant and new ones are module attributes."""

    def __init__(self, module: GraphModule, program: ExportedProgram | None) -> None:
        self._module = module
        self._program = program if program is not None and program.graph_module is module else None
        self._specs: dict[Node, InputSpec] = {}
        self._tensors: dict[Node, torch.Tensor] = {}
        self._replaced: set[Node] = set()
        if self._program is not None:
            inputs, stored = module.graph.find_nodes(op="placeholder"), Stored.of(self._program)
            self._specs = dict(zip(inputs, self._program.graph_signature.input_specs, strict=True))
            self._tensors = {n: t for n in inputs if stored.is_weight(n) and (t := stored.tensor(n)) is not None}

    def __contains__(self, node: Node) -> bool:
        is_generated = node.target in _GENERATORS and not node.all_input_nodes
        return node in self._tensors or node.op == "get_attr" or is_generated

    def read(self, node: Node) -> torch.Tensor:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self._module).detach()
        if node.op == "placeholder":
            return self._tensors[node].detach()
        return node.target(*node.args, **node.kwargs)  # type: ignore[operator]

    def add(self, tensor: torch.Tensor, like: Node, reader: Node) -> Node:
        """A constant with the metadata of `like`, which `finish` removes if it has no other reader."""
        tensor, value = tensor.contiguous(), like.meta["val"].new_empty(tensor.shape)
        if self._program is not None and like.op != "get_attr":
            # Backends put ops between placeholders, so only the very top is sure to come before every reader.
            node = Builder(next(iter(self._module.graph.nodes))).input(f"{like.name}_folded", value)
            target = node.name
            while target in self._program.constants or target in self._program.state_dict:
                target += "_"
            self._program.constants[target] = self._tensors[node] = tensor
            self._specs[node] = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), target)
        else:
            node = Builder(like, before=reader).constant(tensor, "folded")
        node.meta = like.meta
        set_value(node, value)
        self._replaced.add(like)
        return node

    def finish(self) -> None:
        """Drops the constants that were replaced, and names the graph's present inputs and outputs in the signature."""
        for node in self._replaced:
            if not node.users and node in self:
                self._module.graph.erase_node(node)
        self._replaced.clear()
        if self._program is not None:
            graph = self._module.graph
            inputs = [self._specs[node] for node in graph.nodes if node.op == "placeholder"]
            results = zip(
                self._program.graph_signature.output_specs, tree_leaves(graph.output_node().args), strict=True
            )
            set_signature(self._program, ExportGraphSignature(inputs, [_naming(*pair) for pair in results]))


def _naming(spec: OutputSpec, result: object) -> OutputSpec:
    is_tensor = isinstance(spec.arg, TensorArgument) and isinstance(result, Node)
    return dataclasses.replace(spec, arg=TensorArgument(result.name)) if is_tensor else spec  # type: ignore[attr-defined]
