"""Keeps the cast of a scatter's index to int64, which the CPU's kernel needs, wherever the scatter runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from etnpu.backends.qualcomm._passes.matching import is_op
from etnpu.exir.program.provenance import inherit


def following_their_scatter(insert_casts: Callable[[Any, GraphModule], None]) -> Callable[[Any, GraphModule], None]:
    """Extends `I64toI32._cast_op_args_to_i64`. Between two skipped ops, a cast would be a delegate of its own."""

    def cast_op_args_to_i64(self: Any, graph_module: GraphModule) -> None:
        insert_casts(self, graph_module)
        for node in graph_module.graph.nodes:
            if (
                is_op(node, "aten::scatter", "aten::scatter_add", "aten::scatter_reduce")
                and node.target in self.I64_IN_OPS
            ):
                inherit(node.args[2], node)

    return cast_op_args_to_i64
