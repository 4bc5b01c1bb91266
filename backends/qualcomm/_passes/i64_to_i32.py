"""Lets `I64toI32` run on graphs that return sizes or have control flow, whose nested graphs keep their int64."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.qualcomm.utils.constants import QCOM_ORIG_DTYPE
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from etnpu.backends.transforms.rewrite.emitter import Emitter


def with_scalar_tensor(narrowed_ops: set[Any]) -> set[Any]:
    """Extends `I64toI32.I64_OPS`, which has the edge op, although exir leaves this one in ATen's dialect."""
    return {*narrowed_ops, torch.ops.aten.scalar_tensor.default}


def narrowing_inputs(stock: Callable[[Any, GraphModule], None]) -> Callable[[Any, GraphModule], None]:
    """Extends `I64toI32._cast_constant_to_int32`, which takes every `get_attr` for a tensor."""

    def cast_constants(cast_pass: Any, graph_module: GraphModule) -> None:
        for node in graph_module.graph.nodes:
            if isinstance(node.target, HigherOrderOperator):
                _widen_operands(node, cast_pass.copy_op)
        skipped = cast_pass.skip_node
        cast_pass.skip_node = {*skipped, *(name for name, _ in graph_module.named_children())}
        try:
            stock(cast_pass, graph_module)
        finally:
            cast_pass.skip_node = skipped

    return cast_constants


def narrowing_top_graph_only(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Extends `I64toI32.call_submodule`, which retraces the top graph and, from inside it, the nested ones."""

    def call_submodule(cast_pass: Any, graph_module: GraphModule, inputs: Any) -> Any:
        if "_in_top_graph" in vars(cast_pass):
            narrowed, cast_pass.I64_OPS = cast_pass.I64_OPS, set()
            try:
                return stock(cast_pass, graph_module, inputs)
            finally:
                cast_pass.I64_OPS = narrowed
        cast_pass._in_top_graph = True
        try:
            return stock(cast_pass, graph_module, inputs)
        finally:
            del cast_pass._in_top_graph

    return call_submodule


def recording_tensors_only(stock: Callable[[Any, GraphModule], None]) -> Callable[[Any, GraphModule], None]:
    """Extends `I64toI32._record_original_output_dtype`, which asks every output for its dtype."""

    def record(cast_pass: Any, graph_module: GraphModule) -> None:
        outputs = graph_module.graph.output_node().all_input_nodes
        numbers = {node: node.meta["val"] for node in outputs if not isinstance(node.meta["val"], torch.Tensor)}
        for node in numbers:
            node.meta["val"] = ()
        stock(cast_pass, graph_module)
        for node, value in numbers.items():
            node.meta["val"] = value
        for node in graph_module.graph.nodes:  # A tuple needs no record either: each of its getitems has one.
            if not isinstance(node.meta.get("val"), torch.Tensor):
                node.meta.pop(QCOM_ORIG_DTYPE, None)

    return record


def _widen_operands(node: Node, cast: Any) -> None:
    """Adds casts that change nothing yet, and that undo the narrowing once it is done."""

    def widened(operand: Node) -> Node:
        is_int64 = getattr(operand.meta.get("val"), "dtype", None) == torch.int64
        return Emitter(node)(cast, operand, dtype=torch.int64) if is_int64 else operand

    node.args = map_arg(node.args, widened)
