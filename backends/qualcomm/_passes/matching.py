"""Questions that pattern matchers ask of ATen and edge graphs alike."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

DEQUANTIZE = ("quantized_decomposed::dequantize_per_tensor", "quantized_decomposed::dequantize_per_channel")


def is_op(node: Any, *names: str) -> bool:
    """Whether `node` calls any overload of one of these ops, named like `aten::mul`."""
    schema = getattr(node.target, "_schema", None) if isinstance(node, Node) else None
    return schema is not None and schema.name in names


def mutates(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable


def is_written_back(node: Node) -> bool:
    """Whether a new value is copied into `node`, as a functional graph does to a mutable buffer."""
    return any(is_op(user, "aten::copy_") and user.args[0] is node for user in node.users)


def viewed(node: Node) -> Node | None:
    """The tensor whose memory an ATen node may return, as views and in-place ops do."""
    producer: Any = node.args[0] if node.target is operator.getitem else node
    schema = getattr(producer.target, "_schema", None)
    if schema and schema.returns and schema.returns[0].alias_info is not None and producer.all_input_nodes:
        return producer.all_input_nodes[0]
    return None


def owner(node: Node) -> Node:
    """The node that allocated the memory of `node`."""
    while base := viewed(node):
        node = base
    return node


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(statically_known_true(m == n) for m, n in zip(a, b))


def replace_node(node: Node, op: Any, args: tuple[Any, ...]) -> None:
    """Puts one op in the place of `node`, with its metadata, and erases what only `node` needed."""
    graph = node.graph
    with graph.inserting_before(node):
        fused = graph.call_function(op, args)
    fused.meta = dict(node.meta)
    node.replace_all_uses_with(fused)
    unused = [node]
    while unused:
        dead = unused.pop()
        inputs = dead.all_input_nodes
        graph.erase_node(dead)
        unused += [n for n in inputs if n.op == "call_function" and not n.users and not n.is_impure()]


class Constants:
    """The tensors of a graph that are fixed at lowering: attributes, and the lifted state of `program`."""

    def __init__(self, graph_module: GraphModule, program: ExportedProgram | None = None) -> None:
        self._module = graph_module
        self._lifted: dict[str, Any] = {}
        nodes = graph_module.graph.nodes
        self._written = {owner(n.all_input_nodes[0]).target for n in nodes if mutates(n) and n.all_input_nodes}
        if program is not None:
            signature = program.graph_signature
            state = {**program.state_dict, **program.constants}
            # An ATen program shows its writes as in-place ops, and a functional one in its signature.
            written = {owner(n.all_input_nodes[0]).name for n in program.graph.nodes if mutates(n) and n.args}
            mutated = set(signature.buffers_to_mutate.values())
            self._lifted = {
                spec.arg.name: state[spec.target]
                for spec in signature.input_specs
                if spec.target in state and spec.target not in mutated and spec.arg.name not in written
            }

    def tensor(self, node: Any) -> torch.Tensor | None:
        if not isinstance(node, Node) or node.op not in ("get_attr", "placeholder") or node.target in self._written:
            return None
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self._module)
        return self._lifted.get(node.name, getattr(node.meta.get("val"), "constant", None))

    def holds(self, node: Any) -> bool:
        """Whether `node` is a fixed tensor, stored as it is or quantized."""
        return self.tensor(node.args[0] if is_op(node, *DEQUANTIZE) else node) is not None

    def number(self, operand: Any) -> float | None:
        """The value of a Python number or of a fixed tensor with one element."""
        if isinstance(operand, int | float):
            return float(operand)
        tensor = self.tensor(operand)
        return float(tensor.detach()) if tensor is not None and tensor.numel() == 1 else None
