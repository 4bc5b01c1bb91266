"""Copies an input that a delegate returns as it is, which happens when passes cancel all the ops between."""

from __future__ import annotations

from collections.abc import Callable

from executorch.backends.arm._passes.arm_pass_utils import create_node
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import Graph, GraphModule


def copy_forwarded_inputs(graph: Graph) -> bool:
    """Returns whether the graph changed."""
    output = graph.output_node()
    forwarded = [node for node in output.all_input_nodes if node.op == "placeholder"]
    for node in forwarded:
        with graph.inserting_before(output):
            copy = create_node(graph, exir_ops.backend.tosa.IDENTITY.default, args=(node,), from_node=node)
        output.replace_input_with(node, copy)
    return bool(forwarded)


def copying_first(
    stock_call: Callable[[ExportPass, GraphModule], PassResult],
) -> Callable[[ExportPass, GraphModule], PassResult]:
    def call(self: ExportPass, graph_module: GraphModule) -> PassResult:
        if changed := copy_forwarded_inputs(graph_module.graph):
            graph_module.recompile()
        result = stock_call(self, graph_module)
        return PassResult(result.graph_module, result.modified or changed)

    return call
