"""Builds the nodes that replace one node, without retracing the graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Node
from torch.fx.node import map_arg

from etnpu.exir.program.provenance import inherit


def arguments(node: Node) -> dict[str, Any]:
    """An ATen or edge node's arguments by schema name, with defaults, however they were passed."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in schema}
    return {**defaults, **dict(zip(defaults, node.args)), **node.kwargs}


class Emitter:
    """`emit(op, *args)` adds a node before `original`, with a fake value and the original's source."""

    def __init__(self, original: Node) -> None:
        self.original = original
        self.graph = original.graph
        self._fake_mode = detect_fake_mode([n.meta.get("val") for n in (original, *original.all_input_nodes)])

    def __call__(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        fake_args, fake_kwargs = map_arg((args, kwargs), self._value)
        with self._fake_mode or contextlib.nullcontext():
            value = op(*fake_args, **fake_kwargs)
        with self.graph.inserting_before(self.original):
            node = self.graph.call_function(op, args, kwargs)
        inherit(node, self.original)
        node.meta["val"] = value
        return node

    def constant(self, tensor: torch.Tensor, hint: str = "constant") -> Node:
        """A buffer read by `get_attr`. In an ExportedProgram, `lift_constant_tensor_pass` must follow."""
        module = self.graph.owning_module
        if module is None:
            raise ValueError("a constant needs a graph that belongs to a GraphModule")
        name = f"{self.original.name}_{hint}"
        while hasattr(module, name):
            name += "_"
        module.register_buffer(name, tensor)
        with self.graph.inserting_before(self.original):
            node = self.graph.get_attr(name)
        inherit(node, self.original)
        node.meta["val"] = self._fake(tensor)
        return node

    def replace_with(self, result: Node) -> None:
        self.original.replace_all_uses_with(result)
        self.graph.erase_node(self.original)

    def _value(self, node: Node) -> Any:
        value = node.meta["val"]
        return self._fake(value) if isinstance(value, torch.Tensor) else value

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._fake_mode is None or isinstance(tensor, torch._subclasses.FakeTensor):
            return tensor
        return self._fake_mode.from_tensor(tensor, static_shapes=True)
