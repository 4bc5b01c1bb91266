"""Runs etnpu's passes inside ExecuTorch's edge passes, whose classes users name in `passes_job` and `dep_table`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

Call = Callable[[Any, GraphModule], Any]


def preceded_by(*passes: type) -> Callable[[Call], Call]:
    """Extends a pass's `call` with passes that edit the graph in place."""

    def extend(stock: Call) -> Call:
        def call(self: Any, graph_module: GraphModule) -> PassResult:
            modified = [ours().call(graph_module).modified for ours in passes]
            result = stock(self, graph_module)
            return PassResult(result.graph_module, any(modified) or result.modified)

        return call

    return extend


def running(make_pass: Callable[[Any], Any]) -> Callable[[Call], Call]:
    """Replaces a pass's `call` with that of `make_pass(the pass)`."""
    return lambda _stock: lambda self, graph_module: make_pass(self).call(graph_module)
