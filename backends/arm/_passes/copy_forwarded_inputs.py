"""Copies an input that a delegate returns as it is, which happens when passes cancel all the ops between."""

from __future__ import annotations

from torch.fx import GraphModule

from etnpu._compat.private.arm import create_node
from etnpu._compat.private.exir import exir_ops


def copy_forwarded_inputs(module: GraphModule) -> bool:
    """Returns whether the graph changed."""
    graph, output = module.graph, module.graph.output_node()
    forwarded = [node for node in output.all_input_nodes if node.op == "placeholder"]
    for node in forwarded:
        with graph.inserting_before(output):
            copy = create_node(graph, exir_ops.backend.tosa.IDENTITY.default, args=(node,), from_node=node)
        output.replace_input_with(node, copy)
    return bool(forwarded)
