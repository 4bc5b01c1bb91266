"""Lets `I64toI32` run on graphs that return sizes or have control flow, whose nested graphs keep their int64."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.qualcomm.utils.constants import QCOM_ORIG_DTYPE
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from etnpu._compat.private.qualcomm import stock
from etnpu._compat.private.torch import HigherOrderOperator
from etnpu.backends.qualcomm.builders.scatter_form import CANONICAL
from etnpu.backends.transforms.ranges.wide_integers import restore_int64
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import is_op
from etnpu.exir.graph.provenance import inherit

_NO_INT32 = torch.ops.aten.avg_pool2d, torch.ops.aten.avg_pool3d  # HTP takes no integers, and the CPU only int64.


class I64toI32(stock.I64toI32):
    # Stock has the edge op, although exir leaves this one in ATen's dialect.
    I64_OPS = frozenset({*stock.I64toI32.I64_OPS, torch.ops.aten.scalar_tensor.default})
    skip_node: Any
    _depth = 0

    def call(self, graph_module: GraphModule) -> Any:
        result = super().call(graph_module)
        restore_int64(result.graph_module)
        return result

    def call_submodule(self, graph_module: GraphModule, inputs: Any) -> Any:
        """Retraces the top graph and, from inside it, the nested ones."""
        narrowed = self.I64_OPS
        self.I64_OPS = frozenset() if self._depth else narrowed
        self._depth += 1
        try:
            return super().call_submodule(graph_module, inputs)
        finally:
            self.I64_OPS, self._depth = narrowed, self._depth - 1

    def _cast_constant_to_int32(self, graph_module: GraphModule) -> None:
        """Stock takes every `get_attr` for a tensor, and narrows an input that is returned as it came."""
        for node in graph_module.graph.nodes:
            if isinstance(node.target, HigherOrderOperator) or is_op(node, *_NO_INT32):
                self._widen_operands(node)
        skipped, output = self.skip_node, graph_module.graph.output_node()
        returned = output.args
        self.skip_node = {*skipped, *(name for name, _ in graph_module.named_children())}
        try:
            super()._cast_constant_to_int32(graph_module)
        finally:
            self.skip_node, output.args = skipped, returned

    def _cast_op_args_to_i64(self, graph_module: GraphModule) -> None:
        """The cast of an index goes where its scatter goes. Between two skipped ops, it would be a delegate."""
        super()._cast_op_args_to_i64(graph_module)
        for node in graph_module.graph.nodes:
            if is_op(node, *CANONICAL):
                inherit(node.args[2], node)

    def _record_original_output_dtype(self, graph_module: GraphModule) -> None:
        """Stock asks every output for its dtype."""
        outputs = graph_module.graph.output_node().all_input_nodes
        numbers = {node: node.meta["val"] for node in outputs if not isinstance(node.meta["val"], torch.Tensor)}
        for node in numbers:
            node.meta["val"] = ()
        super()._record_original_output_dtype(graph_module)
        for node, value in numbers.items():
            node.meta["val"] = value
        for node in graph_module.graph.nodes:  # A tuple needs no record either: each of its getitems has one.
            if not isinstance(node.meta.get("val"), torch.Tensor):
                node.meta.pop(QCOM_ORIG_DTYPE, None)

    def _widen_operands(self, node: Node) -> None:
        """Adds casts that change nothing yet, and that undo the narrowing once it is done."""

        def widened(operand: Node) -> Node:
            is_int64 = getattr(operand.meta.get("val"), "dtype", None) == torch.int64
            return Builder(node)(self.copy_op, operand, dtype=torch.int64) if is_int64 else operand

        node.args = map_arg(node.args, widened)
