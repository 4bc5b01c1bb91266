"""Traces one op call alone, as `run_decompositions` would trace it in a model, and keeps the graph as a template."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import (
    ProxyTorchDispatchMode,
    PythonKeyTracer,
    get_proxy_slot,
    track_tensor_tree,
)
from torch.fx.traceback import preserve_node_meta

from etnpu._compat.private.torch import (
    DispatchKey,
    DispatchKeySet,
    ExcludeDispatchKeyGuard,
    FakeTensorMode,
    FunctionalTensorMode,
    OperatorBase,
    TracingContext,
    enable_python_dispatcher,
    from_fun,
    storage_id,
    to_fun,
    tracing,
    tree_leaves,
    tree_map,
    tree_map_only,
    unset_fake_temporarily,
)
from etnpu.exir.speed.fake_values import Layout, NotStatic, call_key

Table = dict[OperatorBase, Callable[..., Any]]


class NotCovered(Exception):
    """Only a trace of the whole program is sure to give torch's result."""


# If the program is at fault, torch's own trace raises again, and names the node and its source line.
REASONS_TO_TRACE_WHOLE = (NotCovered, NotStatic, RuntimeError, AssertionError, ValueError, TypeError, IndexError)


@dataclass(frozen=True)
class Template:
    graph: Graph
    writes: tuple[int, ...]  # The inputs that the op changed. The schema of `batch_norm`, for one, does not say.
    shares_storage: bool


class Templates:
    """The caller has put the decompositions of composite ops in force. `python` holds the others."""

    def __init__(self, python: Table) -> None:
        self._python = python
        self._traced: dict[Hashable, Template] = {}
        # With no shape environment, an op that reads its input's data raises and leaves no symbol behind.
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)

    def of(self, op: Any, arguments: Any, inputs: dict[Node, Layout]) -> Template:
        """The template of `op` on `(args, kwargs)`, with a placeholder for each of `inputs`."""
        position = {node: f"%{index}" for index, node in enumerate(inputs)}
        key = call_key(op, *map_arg(arguments, position.__getitem__)), tuple(inputs.values())
        if key not in self._traced:
            self._traced[key] = self._trace(op, arguments, inputs)
        return self._traced[key]

    def _trace(self, op: Any, arguments: Any, inputs: dict[Node, Layout]) -> Template:
        facts: dict[str, Any] = {}

        def call(*tensors: torch.Tensor) -> Any:
            functional = dict(zip(inputs, map(to_fun, tensors)))
            args, kwargs = map_arg(arguments, functional.__getitem__)
            result = tree_map(from_fun, op(*args, **kwargs))
            after = map(from_fun, functional.values())
            facts["writes"] = tuple(i for i, (old, new) in enumerate(zip(tensors, after)) if old is not new)
            facts["shares_storage"] = not _storages(result).isdisjoint(_storages(tensors))
            return result

        with (
            unset_fake_temporarily(),
            tracing(TracingContext(self._mode)),
            self._mode,
            torch.no_grad(),
            enable_python_dispatcher(),
            preserve_node_meta(),
            FunctionalTensorMode(_allow_token_discovery=True),
            ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.Functionalize)),
        ):
            # Leaves, as weights are. How `matmul` decomposes depends on `requires_grad`.
            fakes = [
                layout._replace(requires_grad=False).make(self._mode).requires_grad_(layout.requires_grad)
                for layout in inputs.values()
            ]
            graph = _graph_of(call, fakes, self._python)
        if graph.find_nodes(op="get_attr"):
            raise NotCovered(f"{op} makes a constant")
        return Template(graph, **facts)


def _graph_of(call: Callable[..., Any], fakes: list[torch.Tensor], table: Any) -> Graph:
    """As `make_fx` traces it. That also patches `nn.Module` and builds a module, which takes longer than one op."""
    tracer = PythonKeyTracer()
    tracer.root, tracer.graph, tracer.tensor_attrs = torch.nn.Module(), Graph(), {}
    inputs = [tracer.create_proxy("placeholder", f"input_{index}", (), {}) for index in range(len(fakes))]
    track_tensor_tree(fakes, inputs, constant=None, tracer=tracer)
    with ProxyTorchDispatchMode(tracer, "real", decomposition_table=table):
        result = call(*fakes)
    tracer.graph.output(tree_map_only(torch.Tensor, lambda each: get_proxy_slot(each, tracer).proxy.node, result))
    return tracer.graph


def _storages(values: Any) -> set[int]:
    return {storage_id(value.untyped_storage()) for value in tree_leaves(values) if isinstance(value, torch.Tensor)}
