"""Stock's passes that overlook the encodings which a node holds once its Q and DQ nodes are folded."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node

from etnpu._compat.private.arm import stock
from etnpu._compat.private.exir import exir_ops
from etnpu.exir.graph.op import dtype_of


class FuseDuplicateUsersPass(stock.FuseDuplicateUsersPass):
    """Two equal calls can differ in their encodings alone."""

    def _build_user_signature(self, node: Node) -> Any:
        signature = super()._build_user_signature(node)
        return signature and (*signature, *(repr(node.meta.get(key)) for key in ("input_qparams", "output_qparams")))


class MatchArgDtypePass(stock.MatchArgDtypePass):
    def call(self, graph_module: GraphModule) -> Any:
        """A function that will be a table still looks like a float. Stock would cast a choice's other side to that."""
        where = exir_ops.edge.aten.where.self
        choices = graph_module.graph.find_nodes(op="call_function", target=where)
        mixed = (node for node in choices if dtype_of(node.args[1]) != dtype_of(node.args[2]))
        are_encoded = all(node.meta.get("output_qparams") for node in mixed)
        self.target_ops = stock.MatchArgDtypePass.target_ops - ({where} if are_encoded else set())
        return super().call(graph_module)
