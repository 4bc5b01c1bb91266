"""Lets QNN's edge passes run on a graph with control flow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule


def skipping_nested_graphs(stock: Callable[[Any, GraphModule], None]) -> Callable[[Any, GraphModule], None]:
    """Extends `I64toI32._cast_constant_to_int32`, which takes every `get_attr` for a tensor."""

    def cast_constants(cast_pass: Any, graph_module: GraphModule) -> None:
        skipped = cast_pass.skip_node
        cast_pass.skip_node = {*skipped, *(name for name, _ in graph_module.named_children())}
        try:
            stock(cast_pass, graph_module)
        finally:
            cast_pass.skip_node = skipped

    return cast_constants
