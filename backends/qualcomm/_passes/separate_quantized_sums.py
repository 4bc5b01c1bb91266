"""Lowers around HTP's quantized scatter sum, of which only one is right among several that have equal sources.

A copy of the source does not help, since the compiler merges equal tensors again. So sums whose sources could be
equal each get a different number of extra updates, which add 0 to slot 0.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.qualcomm.builders.scatter_form import Scatter
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, shape_of
from etnpu.exir.graph.reasons import is_pinned

aten = torch.ops.aten


class SeparateQuantizedSums(PassBase):
    """Follows the scatter's rules, on a graph with Q and DQ nodes."""

    def call(self, graph_module: GraphModule) -> PassResult:
        alike: dict[Any, list[Node]] = defaultdict(list)
        for node in graph_module.graph.nodes:
            if node.target in (aten.scatter_add.default, aten.scatter_reduce.two) and not is_pinned(node):
                scatter, encoding = Scatter.of(Op(node)), Op(node).encoding
                # The fault does not appear with a zero point of 0.
                if scatter.reduce == "sum" and encoding and encoding.zero_point and scatter.is_static():
                    alike[encoding, scatter.source.meta["val"].numel()].append(node)
        groups = [sums for sums in alike.values() if len(sums) > 1]
        for sums in groups:
            size = sums[0].args[3].meta["val"].numel()  # type: ignore[union-attr]
            for node in sums:
                size = _extend(node, beyond=size)
        if groups:
            graph_module.recompile()
        return PassResult(graph_module, bool(groups))


def _extend(node: Node, beyond: int) -> int:
    """Gives the sum more than `beyond` updates, and returns how many."""
    scatter, build = Scatter.of(Op(node)), Builder(node)
    shape = shape_of(scatter.index)
    per_step = scatter.index.meta["val"].numel() // shape[scatter.dim]
    steps = beyond // per_step + 1
    shape[scatter.dim] = steps - shape[scatter.dim]
    for position in (2, 3):
        operand: Any = node.args[position]
        with build.encoded(Op(node).encoding):
            zeros = build(aten.full.default, shape, 0, dtype=operand.meta["val"].dtype)
            node.update_arg(position, build(aten.cat.default, [zeros, operand], scatter.dim))
    return steps * per_step
