"""Skips passes that would find nothing to change.

One that rebuilds the graph is skipped only in `to_edge`: a rebuild also renames nodes and refreshes their values, and
there the passes around it do both.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from executorch.exir import passes
from executorch.exir.passes.dim_order_ops_registry import DimOrderOpsMap
from executorch.exir.passes.remove_mixed_type_operators import RemoveMixedTypeOperators
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from etnpu._compat.private.torch import schema_of
from etnpu.exir.graph.arguments import arguments
from etnpu.exir.graph.kinds import aten_op

_aten = torch.ops.aten
_PROMOTING = {_aten.add, _aten.sub, _aten.mul, _aten.div, _aten.minimum, _aten.cat, _aten.stack}

Pass = Callable[[GraphModule], PassResult]


def _has_number_for_tensor(node: Node) -> bool:
    """Whether a Python number or a symbol stands where the schema has a tensor."""
    if aten_op(node) is None:
        return False
    schema, given = schema_of(node.target), arguments(node)
    tensors = [given.get(argument.name) for argument in schema.arguments if isinstance(argument.type, torch.TensorType)]
    values = [tensor.meta.get("val", 0) if isinstance(tensor, Node) else tensor for tensor in tensors]
    return not all(value is None or isinstance(value, torch.Tensor) for value in values)


def _has_mixed_types(node: Node) -> bool:
    if getattr(node.target, "overloadpacket", None) not in _PROMOTING:
        return False
    dtypes = {getattr(each.meta.get("val"), "dtype", None) for each in (node, *node.all_input_nodes)}
    return len(dtypes) > 1 or None in dtypes or _has_number_for_tensor(node)


# For each pass, a test that holds for every node that it could change.
_COULD_CHANGE: dict[type, Callable[[Node], bool]] = {
    passes.NormalizeTransposePass: lambda node: node.target is _aten.t.default,
    passes.ReplaceBrokenOpsWithFunctionalOpsPass: lambda node: getattr(node.target, "is_view", False),
    passes.ScalarToTensorPass: _has_number_for_tensor,
    passes.SymToTensorPass: _has_number_for_tensor,
    RemoveMixedTypeOperators: _has_mixed_types,
    passes.MemoryFormatOpsPass: lambda node: node.target in DimOrderOpsMap,
}


def unless_idle(stock: Pass) -> Pass:
    could_change = _COULD_CHANGE.get(type(inspect.unwrap(stock)))
    if could_change is None:
        return stock

    def run(module: GraphModule) -> PassResult:
        has_subgraphs = next(module.children(), None) is not None
        if has_subgraphs or any(could_change(node) for node in module.graph.nodes if node.op == "call_function"):
            return stock(module)
        return PassResult(module, False)

    return run


def listing_unless_idle(stock: Callable[..., Any]) -> Callable[..., Any]:
    def get_passes(config: Any) -> Any:
        before, after = stock(config)
        return [unless_idle(each) for each in before], after

    return get_passes


def making_unless_idle(make_pass: Callable[[], Pass]) -> Callable[[], Pass]:
    return lambda: unless_idle(make_pass())


def unless_all_are_read(stock: Callable[..., bool]) -> Callable[..., bool]:
    """Extends `Graph.eliminate_dead_code`, which lints the graph and asks each node for its effects."""

    def eliminate_dead_code(graph: Graph, is_impure_node: Callable[[Node], bool] | None = None) -> bool:
        module = graph.owning_module
        has_subgraphs = module is not None and any(isinstance(child, GraphModule) for child in module.children())
        are_read = all(node.users or node.op in ("placeholder", "output") for node in graph.nodes)
        return False if are_read and not has_subgraphs and is_impure_node is None else stock(graph, is_impure_node)

    return eliminate_dead_code
