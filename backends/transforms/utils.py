"""Helpers for any backend's pass manager."""

from __future__ import annotations

from torch.fx import GraphModule

from etnpu._compat.private.torch import names_in_use


def reserve_node_names(graph_module: GraphModule) -> None:
    """Keeps the nodes that a pass adds from taking a name in use, in nested graphs too. Renames nothing.

    torch.export names inputs, and the ops that it renames for them, without telling the graph's namespace.
    An input's target is reserved as well: it is the name of the argument in the generated code, and for a
    lifted constant it can differ from the node's name.
    """
    for module in graph_module.modules():
        if isinstance(module, GraphModule):
            used = names_in_use(module.graph)  # torch.fx has no public way to reserve a name.
            used.update(node.name for node in module.graph.nodes)
            used.update(node.target for node in module.graph.find_nodes(op="placeholder"))
