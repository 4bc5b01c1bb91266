"""Copies an input that a delegate returns as it is, which happens when passes cancel all the ops between."""

from __future__ import annotations

from torch.fx import GraphModule

from etnpu._compat.private.exir import exir_ops
from etnpu.exir.graph.builder import Builder


def copy_forwarded_inputs(module: GraphModule) -> bool:
    """Returns whether the graph changed."""
    output = module.graph.output_node()
    forwarded = [node for node in output.all_input_nodes if node.op == "placeholder"]
    for node in forwarded:
        copy = Builder(node, before=output).known(node.meta["val"], exir_ops.backend.tosa.IDENTITY.default, node)
        copy.meta = dict(node.meta)
        output.replace_input_with(node, copy)
    return bool(forwarded)
