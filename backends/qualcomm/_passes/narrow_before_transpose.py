"""Casts an int64 input to int32 before the transpose that puts it in NHWC, since HTP cannot transpose int64."""

from __future__ import annotations

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.qualcomm._passes.matching import is_op
from etnpu.backends.transforms.emitter import Emitter

_aten = exir_ops.edge.aten


class NarrowBeforeTranspose(PassBase):
    """Runs on a delegate's graph, once its layouts are chosen and its casts fused."""

    def call(self, graph_module: GraphModule) -> PassResult:
        graph = graph_module.graph
        permutes = graph.find_nodes(op="call_function", target=_aten.permute_copy.default)
        wide = [p for p in permutes if p.meta["val"].dtype == torch.int64 and not _is_output(p)]
        for permute in wide:
            permute.update_arg(0, Emitter(permute)(_aten._to_copy.default, permute.args[0], dtype=torch.int32))
            permute.meta = {**permute.meta, "val": permute.meta["val"].to(torch.int32)}
            for cast in [user for user in permute.users if _is_cast_to_int32(user) and not _is_output(user)]:
                cast.replace_all_uses_with(permute)
                graph.erase_node(cast)
        if wide:
            graph_module.recompile()
        return PassResult(graph_module, bool(wide))


def _is_output(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _is_cast_to_int32(node: Node) -> bool:
    return is_op(node, "aten::_to_copy", "dim_order_ops::_to_dim_order_copy") and node.meta["val"].dtype == torch.int32
