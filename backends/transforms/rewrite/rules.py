"""Rewrite rules that are written once and apply to both ATen and edge graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.passes import dim_order_ops_registry  # noqa: F401  (defines the edge dialect's cast)
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from torch.fx import Graph, GraphModule, Node

from etnpu.backends.transforms.rewrite.aliases import Aliases
from etnpu.backends.transforms.rewrite.emitter import Emitter
from etnpu.backends.transforms.rewrite.refresh_strides import refresh_strides
from etnpu.exir.backend.reasons import is_pinned

aten = torch.ops.aten

_EDGE_FORMS = {
    aten.reshape.default: aten.view_copy.default,
    aten.permute.default: aten.permute_copy.default,
    aten.select.int: aten.select_copy.int,
}


class DialectEmitter(Emitter):
    """Takes ATen ops and emits them in the original's dialect. A number given for a tensor becomes a constant."""

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        if isinstance(op, torch._ops.OpOverload):
            takes_tensor = [isinstance(argument.type, torch.TensorType) for argument in op._schema.arguments]
            like = next((arg for arg in reversed(args) if isinstance(arg, Node)), self.original)
            args = tuple(self.tensor(arg, dtype_of(like)) if t else arg for arg, t in zip(args, takes_tensor))
            op = aten_to_edge(_EDGE_FORMS.get(op, op)) if self.is_edge else op
        return super().__call__(op, *args, **kwargs)

    def tensor(self, value: Any, dtype: torch.dtype) -> Node:
        return value if isinstance(value, Node) else self.constant(torch.tensor(value, dtype=dtype))

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        if dtype_of(node) == dtype:
            return node
        if self.is_edge:
            return self(exir_ops.edge.dim_order_ops._to_dim_order_copy.default, node, dtype=dtype)
        return self(aten.to.dtype, node, dtype)

    def reshape(self, node: Node, shape: list[int]) -> Node:
        return node if list(node.meta["val"].shape) == shape else self(aten.reshape.default, node, shape)

    @property
    def is_edge(self) -> bool:
        return isinstance(self.original.target, EdgeOpOverload)


# Returns what replaces the node, or None to leave it. A rule that declines emits nothing.
Rule = Callable[[Node, DialectEmitter], Node | None]


def apply_rules(module: GraphModule, *stages: Mapping[str, Rule]) -> bool:
    """Applies to each node the rule for its op's name, such as `index`, once a stage. Returns whether any applied."""
    changed = False
    for rules in stages:
        changed |= _apply_stage(module.graph, rules)
    return changed


def _apply_stage(graph: Graph, rules: Mapping[str, Rule]) -> bool:
    changed, aliases, restrided = False, None, []
    for node in list(graph.nodes):
        rule = rules.get(base_name(node))
        if rule is None or is_pinned(node) or any("val" not in n.meta for n in (node, *node.all_input_nodes)):
            continue
        emit = DialectEmitter(node)
        if (result := rule(node, emit)) is None:
            continue
        changed = True
        if result is not node:
            if not emit.is_edge and is_tensor(node) and _strides(node) != _strides(result):
                aliases = aliases or Aliases(graph)
                restrided.append(result)
            emit.replace_with(result)
    if restrided:
        refresh_strides(graph, restrided, aliases)
    return changed


def _strides(node: Node) -> str:
    return str(node.meta["val"].stride())  # Comparing symbolic strides would add guards.


def on_floats(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Limits `rules` to nodes whose operands are all fp32 or all fp16."""

    def rule(node: Node, emit: DialectEmitter) -> Node | None:
        dtypes = {dtype_of(n) if is_tensor(n) else None for n in node.all_input_nodes}
        return rules[base_name(node)](node, emit) if dtypes in ({torch.float32}, {torch.float16}) else None

    return dict.fromkeys(rules, rule)


def base_name(node: Node) -> str:
    """The op's name without namespace or overload, which is the same in both dialects. Empty for other nodes."""
    schema = getattr(node.target, "_schema", None)
    namespace, _, name = schema.name.partition("::") if schema else ("", "", "")
    return name if namespace in ("aten", "dim_order_ops") else ""


def dtype_of(node: Node) -> torch.dtype:
    return node.meta["val"].dtype


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def is_tensor(value: Any) -> TypeGuard[Node]:
    """Whether an argument is a tensor, as opposed to a number or a symbolic size."""
    return isinstance(value, Node) and isinstance(value.meta.get("val"), torch.Tensor)


def is_dequantized(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and "::dequantize" in schema.name
