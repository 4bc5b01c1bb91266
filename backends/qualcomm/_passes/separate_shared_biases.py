"""Lets each call of a layer quantize the layer's bias for itself."""

from __future__ import annotations

from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule, Node

from etnpu.backends.transforms.rewrite.rules import base_name


class SeparateSharedBiases(ExportPass):
    """HTP takes a bias to have the scale of the input times that of the weight, which differs from call to call.

    The quantizer observes a node once, so each call gets its own node for the same attribute.
    """

    def call(self, graph_module: GraphModule) -> PassResult:
        graph, seen, changed = graph_module.graph, set(), False
        for node in graph.nodes:
            is_layer = base_name(node) == "linear" or base_name(node).startswith("conv")
            bias = node.args[2] if is_layer and len(node.args) > 2 else None
            if not isinstance(bias, Node) or bias.op != "get_attr":
                continue
            if bias in seen:
                with graph.inserting_before(node):
                    node.update_arg(2, graph.node_copy(bias))
                changed = True
            seen.add(bias)
        return PassResult(graph_module, changed)
