"""Stock's decomposition of attention, with the user's source line on each piece."""

from __future__ import annotations

from typing import Any

from executorch.backends.transforms import decompose_sdpa as stock
from torch.fx import GraphModule, Node


class DecomposeAttention(stock.DecomposeScaledDotProductAttention):
    def _decompose_sdpa_node(self, graph_module: GraphModule, node: Node, *args: Any) -> None:
        piece, end, trace = node.prev, node.next, node.meta.get("stack_trace")
        super()._decompose_sdpa_node(graph_module, node, *args)
        while trace and (piece := piece.next) is not end:
            piece.meta["stack_trace"] = trace
