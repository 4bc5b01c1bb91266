"""Splits `max.dim` and `min.dim` into ops with one result each."""

from __future__ import annotations

from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule

from etnpu.backends.transforms.rewrite.emitter import Emitter, arguments

edge = exir_ops.edge.aten

_PARTS = {
    edge.max.dim: (edge.amax.default, edge.argmax.default),
    edge.min.dim: (edge.amin.default, edge.argmin.default),
}


class DecomposeMinMaxDim(ExportPass):
    """Stock knows only the spelling `torch.max(x, dim)`. The indices of `x.max(dim)` crash its builder."""

    def call(self, graph_module: GraphModule) -> PassResult:
        graph = graph_module.graph
        nodes = [node for op in _PARTS for node in graph.find_nodes(op="call_function", target=op)]
        for node in nodes:
            emit, named = Emitter(node), arguments(node)
            values, indices = _PARTS[node.target]
            for getitem in list(node.users):
                if getitem.users:
                    op, dim = (indices, named["dim"]) if getitem.args[1] else (values, [named["dim"]])
                    getitem.replace_all_uses_with(emit(op, named["self"], dim, named["keepdim"]))
                graph.erase_node(getitem)
            graph.erase_node(node)
        return PassResult(graph_module, bool(nodes))
