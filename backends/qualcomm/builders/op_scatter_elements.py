"""Builds `scatter`, `scatter_add` and `scatter_reduce` as QNN's ScatterElements, or as ScatterNd in floating point."""

from __future__ import annotations

import math
import warnings
from typing import Any, ClassVar

import torch
from executorch.backends.qualcomm.builders.node_visitor import NodeVisitor
from executorch.backends.qualcomm.builders.qnn_constants import OpReshape, OpScatterElements, OpScatterNd
from executorch.backends.qualcomm.builders.utils import is_graph_input, is_mutable_buffer_input
from executorch.backends.qualcomm.utils.constants import QCOM_AXIS_ORDER, QCOM_QUANT_ATTRS, QCOM_SCALE
from torch.fx import Node

from etnpu.backends.qualcomm._passes.matching import is_op
from etnpu.backends.qualcomm._passes.scatter_rewriter import MAX_RANK, Scatter
from etnpu.backends.qualcomm.builders.encoding import Encoding, encoded_range
from etnpu.backends.qualcomm.builders.wrappers import NATIVE, STATIC, extra_tensor, make_op
from etnpu.exir.program.provenance import describe

_REDUCTIONS = {
    None: OpScatterElements.Reduction.NONE,
    "sum": OpScatterElements.Reduction.ADD,
    "prod": OpScatterElements.Reduction.MUL,
    "amax": 3,  # QNN_OP_SCATTER_ELEMENTS_REDUCTION_MAX, which ExecuTorch's constants lack
}


class ScatterElements(NodeVisitor):
    """Takes the forms that `NormalizeScatter` and `LowerScatterReductions` leave, and declines the others."""

    target: ClassVar[list[str]] = [
        "aten.scatter.src",
        "aten.scatter.value",
        "aten.scatter_add.default",
        "aten.scatter_reduce.two",
    ]

    def define_node(self, node: Node, nodes_to_wrappers: Any) -> list[Any] | None:
        scatter = Scatter.of(node)
        if not _has_qnn_form(scatter) or not self._operands_are_encoded_like(node, scatter):
            return None
        index_value = self.get_tensor(self.get_node(scatter.index), node).to(torch.int32)
        data = self._define(scatter.data, node, nodes_to_wrappers)
        index = self.define_tensor(self.get_node(scatter.index), node, index_value, NATIVE, nodes_to_wrappers)
        if isinstance(scatter.source, Node):
            updates = self._define(scatter.source, node, nodes_to_wrappers)
        else:
            updates = self._define_scalar(scatter.source, index_value.shape, node, nodes_to_wrappers)
        result = self._define(node, node, nodes_to_wrappers)

        reduction = {OpScatterElements.param_reduction: _REDUCTIONS[scatter.reduce]}
        in_float = node.meta["val"].is_floating_point() and not node.meta.get(QCOM_QUANT_ATTRS)
        if in_float and scatter.reduce and index_value.dim() == 1:
            # HTP's ScatterElements has no reduction in fp16. ScatterNd has, and numbers them alike.
            points = self.define_tensor(
                extra_tensor(node, "points"), node, index_value.unsqueeze(1), NATIVE, nodes_to_wrappers
            )
            return [
                make_op(f"{node.name}_points", OpReshape.op_name, [index], points),
                make_op(node.name, OpScatterNd.op_name, [data, points, updates], result, reduction),
            ]
        axis = node.meta[QCOM_AXIS_ORDER].index(scatter.dim) if QCOM_AXIS_ORDER in node.meta else scatter.dim
        params = {OpScatterElements.param_axis: axis, **reduction}
        return [make_op(node.name, OpScatterElements.op_name, [data, index, updates], result, params)]

    def _operands_are_encoded_like(self, node: Node, scatter: Scatter) -> bool:
        """Whether all are quantized or none. A mutable buffer has no Q of its own, and takes the result's."""
        encoding = node.meta.get(QCOM_QUANT_ATTRS)
        operands = [self.get_node(operand) for operand in scatter.operands]
        for operand in operands:
            is_input = is_mutable_buffer_input(operand, self.edge_program) or is_graph_input(operand, self.edge_program)
            if encoding and is_input and not operand.meta.get(QCOM_QUANT_ATTRS) and _only_read_by(operand, node):
                operand.meta[QCOM_QUANT_ATTRS] = dict(encoding)
        return all(bool(operand.meta.get(QCOM_QUANT_ATTRS)) == bool(encoding) for operand in operands)

    def _define(self, operand: Node, node: Node, nodes_to_wrappers: Any) -> Any:
        operand = self.get_node(operand)
        return self.define_tensor(operand, node, self.get_tensor(operand, node), NATIVE, nodes_to_wrappers)

    def _define_scalar(self, value: float, shape: torch.Size, node: Node, nodes_to_wrappers: Any) -> Any:
        updates = extra_tensor(node, "updates", like=node)
        if encoding := node.meta.get(QCOM_QUANT_ATTRS):
            value = _saturated(value, encoding, node)
        tensor = torch.full(shape, value, dtype=node.meta["val"].dtype)
        return self.define_tensor(updates, node, tensor, STATIC, nodes_to_wrappers)


def _has_qnn_form(scatter: Scatter) -> bool:
    index = scatter.index.meta["val"]
    fits = scatter.source_fits_index() if isinstance(scatter.source, Node) else scatter.is_static()
    # Beyond MAX_RANK the backend's check passes, and then its compiler crashes.
    has_reduction = scatter.reduce in _REDUCTIONS and scatter.include_self
    return fits and has_reduction and 1 <= index.dim() <= MAX_RANK and not scatter.is_empty()


def _only_read_by(operand: Node, node: Node) -> bool:
    """The destination of a `copy` is overwritten, not read."""
    return all(
        u is node or (is_op(u, "aten::copy") and u.args[1] is not operand) for u in operand.users if u.op != "output"
    )


def _saturated(value: float, encoding: Encoding, node: Node) -> float:
    low, high = encoded_range(encoding)
    nearest = min(max(value, low), high)
    if math.isfinite(value) and abs(nearest - value) > encoding[QCOM_SCALE]:
        warnings.warn(
            f"{describe(node)} writes {value:g}, outside its quantized range [{low:.4g}, {high:.4g}], so it will "
            f"write {nearest:.4g}. Quantize the model again after etnpu.install() to cover it.",
            stacklevel=1,
        )
    return nearest
