"""Runs etnpu's rewrites inside ExecuTorch's passes, whose classes stay because users name them in their pipelines."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

Call = Callable[[Any, GraphModule], Any]


def preceded_by(*rewrites: Callable[[GraphModule], bool]) -> Callable[[Call], Call]:
    """Extends a pass's `call` with rewrites that edit the graph in place, and return whether they changed it."""

    def extend(stock: Call) -> Call:
        def call(self: Any, graph_module: GraphModule) -> PassResult:
            modified = [rewrite(graph_module) for rewrite in rewrites]
            if any(modified):
                graph_module.recompile()
            result = stock(self, graph_module)
            return PassResult(result.graph_module, any(modified) or result.modified)

        return call

    return extend


def running(make_pass: Callable[[Any], Any]) -> Callable[[Call], Call]:
    """Replaces a pass's `call` with that of `make_pass(the pass)`."""
    return lambda _stock: lambda self, graph_module: make_pass(self).call(graph_module)
