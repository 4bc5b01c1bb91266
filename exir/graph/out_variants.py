"""Undoes what `to_executorch` does to the edge program that it is given, whose ops it turns into out variants."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from executorch.exir import memory
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from etnpu._compat.private.torch import OpOverload, schema_of, set_graph_module

_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


@functools.cache
def functional_variant(target: Any) -> Any:
    """The ATen op that `target` is the out variant of, or `target` itself."""
    if target is memory.view:
        return torch.ops.aten.view_copy.default
    if isinstance(target, OpOverload) and any(argument.is_out for argument in schema_of(target).arguments):
        for overload in target.overloadpacket.op_overloads():
            if not schema_of(overload).is_mutable and _inputs(overload) == _inputs(target):
                return overload
    return target


def without_out_variants(program: ExportedProgram) -> ExportedProgram:
    """A view of `program`, sharing its weights and delegates, whose main graph has functional edge ops again."""
    if all(functional_variant(node.target) is node.target for node in program.graph.nodes if callable(node.target)):
        return program
    graph = Graph()
    graph.output(graph.graph_copy(program.graph, {}))
    for node in reversed(graph.nodes):
        if node.op != "call_function":
            continue
        if functional_variant(node.target) is not node.target:
            _make_functional(node)
        elif not node.users and memory.alloc in (node.target, *(source.target for source in node.all_input_nodes)):
            graph.erase_node(node)
    view = copy.copy(program)
    set_graph_module(view, GraphModule(program.graph_module, graph))
    return view


def _make_functional(node: Node) -> None:
    op = functional_variant(node.target)
    names = {argument.name for argument in schema_of(op).arguments}
    kwargs = {name: value for name, value in node.kwargs.items() if name in names}
    # An out variant may take its result's type from `out` in place of a `dtype` argument.
    if "dtype" in names and all(argument.name != "dtype" for argument in schema_of(node.target).arguments):
        kwargs["dtype"] = node.meta["val"].dtype
    node.target, node.kwargs = aten_to_edge(op), kwargs


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    """An op's arguments, less those that only its out variant or only its functional variant has."""
    arguments = (a for a in schema_of(op).arguments if not a.is_out and a.name not in _TENSOR_OPTIONS)
    return [(argument.name, str(argument.type)) for argument in arguments]
