"""Rank reduction for what only decomposition shows, such as the views inside `einsum` or `repeat_interleave`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from etnpu.backends.transforms.reduce_rank import ReduceRank


def after_reducing_rank(call: Callable[[Any, GraphModule], Any]) -> Callable[[Any, GraphModule], Any]:
    """Extends an edge pass that runs after the fusions, and while quantize and dequantize are still nodes."""

    def reduce_then_call(self: Any, graph_module: GraphModule) -> Any:
        ReduceRank()(graph_module)
        return call(self, graph_module)

    return reduce_then_call
