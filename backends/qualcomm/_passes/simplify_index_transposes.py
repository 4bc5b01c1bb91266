"""Rewrites the transposes that put an index in NHWC, where HTP would refuse them.

It cannot transpose int64, and it fails on an int32 transpose that is undone while something else reads it.
"""

from __future__ import annotations

import torch
from executorch.backends.qualcomm.utils.constants import QCOM_INSERTED_PERMUTE
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu._compat.private.exir import exir_ops
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, is_op

_aten = exir_ops.edge.aten


class SimplifyIndexTransposes(PassBase):
    """Runs on a delegate's graph, once its layouts are chosen and its casts fused."""

    def call(self, graph_module: GraphModule) -> PassResult:
        graph = graph_module.graph
        permutes = graph.find_nodes(op="call_function", target=_aten.permute_copy.default)
        if not (permutes := [p for p in permutes if _is_index(p) and not _is_output(p)]):
            return PassResult(graph_module, False)
        for permute in permutes:
            if permute.meta["val"].dtype == torch.int64:
                _narrow_first(permute)
            for cast in [user for user in permute.users if _is_cast_to_int32(user) and not _is_output(user)]:
                cast.replace_all_uses_with(permute)
            if _undoes(permute, first := permute.all_input_nodes[0]):
                permute.replace_all_uses_with(first.all_input_nodes[0])
        graph.eliminate_dead_code()
        graph_module.recompile()
        return PassResult(graph_module, True)


def _narrow_first(permute: Node) -> None:
    permute.update_arg(0, Builder(permute)(_aten._to_copy.default, permute.args[0], dtype=torch.int32))
    permute.meta = {**permute.meta, "val": permute.meta["val"].to(torch.int32)}


def _undoes(second: Node, first: Node) -> bool:
    """Whether both only change the layout, and the second changes it back."""
    if not all(node.meta.get(QCOM_INSERTED_PERMUTE) for node in (first, second)):
        return False
    return all(first.args[1][dim] == at for at, dim in enumerate(second.args[1]))  # type: ignore[index, arg-type]


def _is_index(node: Node) -> bool:
    return node.meta["val"].dtype in (torch.int32, torch.int64)


def _is_output(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _is_cast_to_int32(node: Node) -> bool:
    return is_op(node, Kind.CAST) and node.meta["val"].dtype == torch.int32
