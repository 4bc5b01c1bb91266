"""Skips the first of two casts, unless it rounds or wraps values as in `x.int().float()`."""

from __future__ import annotations

import torch
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu._compat.private.exir import exir_ops
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, is_op


class FuseConsecutiveCast(PassBase):
    """Also narrows casts to int64, which QNN has only as a graph's input or output."""

    def call(self, graph_module: GraphModule) -> PassResult:
        graph = graph_module.graph
        if not (casts := [node for node in graph.nodes if is_op(node, Kind.CAST)]):
            return PassResult(graph_module, False)
        for cast in casts:
            first = cast.all_input_nodes[0]
            if is_op(first, Kind.CAST) and keeps_values(_dtype(source := first.all_input_nodes[0]), _dtype(first)):
                cast.replace_input_with(first, source)
            if _dtype(cast) == torch.int64:
                _narrow_for_inner_users(cast)
        graph.eliminate_dead_code()
        graph_module.recompile()
        return PassResult(graph_module, True)


def keeps_values(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast keeps every value that HTP can compute with: its integers have at most 32 bits."""
    source, target = (torch.int32 if dtype == torch.int64 else dtype for dtype in (source, target))
    if target.is_floating_point and not source.is_floating_point:
        # float32 is exact up to 2**24, but HTP would compute it in fp16: skipping it is the closer answer.
        return source.itemsize == 1 or target.itemsize >= 4
    return torch.promote_types(source, target) == target


def _dtype(node: Node) -> torch.dtype:
    """Quantized codes stand for real numbers."""
    return torch.float32 if node.meta.get(QCOM_QUANT_ATTRS) else node.meta["val"].dtype


def _narrow_for_inner_users(cast: Node) -> None:
    build, value = Builder(cast, before=cast.next), cast.meta["val"].to(torch.int32)
    narrow = build.as_original(build.known(value, exir_ops.edge.aten._to_copy.default, *cast.args, dtype=torch.int32))
    cast.replace_all_uses_with(narrow, delete_user_cb=lambda user: user.op != "output")
