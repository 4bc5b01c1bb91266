"""Builds `scatter`, `scatter_add` and `scatter_reduce` as QNN's ScatterElements, or as ScatterNd in floating point."""

from __future__ import annotations

import math
import warnings
from typing import Any, ClassVar

import torch
from executorch.backends.qualcomm.builders.node_visitor import NodeVisitor
from executorch.backends.qualcomm.builders.qnn_constants import OpReshape, OpScatterElements, OpScatterNd
from executorch.backends.qualcomm.builders.utils import is_graph_input, is_mutable_buffer_input
from executorch.backends.qualcomm.utils.constants import QCOM_AXIS_ORDER, QCOM_QUANT_ATTRS
from torch.fx import Node

from etnpu.backends.qualcomm.builders.op_sequence import STATIC, OpSequence
from etnpu.backends.qualcomm.builders.scatter_form import MAX_RANK, Scatter
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.kinds import is_op
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.provenance import describe

_REDUCTIONS = {
    None: OpScatterElements.Reduction.NONE,
    "sum": OpScatterElements.Reduction.ADD,
    "prod": OpScatterElements.Reduction.MUL,
    "amax": 3,  # QNN_OP_SCATTER_ELEMENTS_REDUCTION_MAX, which ExecuTorch's constants lack
}


class ScatterElements(NodeVisitor):
    """Takes the forms that the scatter's rules leave, and declines the others."""

    target: ClassVar[list[str]] = [
        "aten.scatter.src",
        "aten.scatter.value",
        "aten.scatter_add.default",
        "aten.scatter_reduce.two",
    ]

    def define_node(self, node: Node, nodes_to_wrappers: Any) -> list[Any] | None:
        scatter = Scatter.of(Op(node))
        if not _has_qnn_form(scatter) or not self._operands_are_encoded_like(node, scatter):
            return None
        op, qnn = Op(node), OpSequence(self, node, nodes_to_wrappers)
        positions = qnn.value(scatter.index).to(torch.int32)
        data, index = qnn.tensor(scatter.data), qnn.tensor(scatter.index, positions)
        if isinstance(scatter.source, Node):
            updates = qnn.tensor(scatter.source)
        else:
            value = _saturated(scatter.source, op.encoding, node) if op.encoding else scatter.source
            updates = qnn.extra(torch.full(positions.shape, value, dtype=op.dtype), STATIC, encoded_like=node)

        reduction = _REDUCTIONS[scatter.reduce]
        if op.is_float and scatter.reduce and positions.dim() == 1:
            # HTP's ScatterElements has no reduction in fp16. ScatterNd has, and numbers them alike.
            points = qnn.add(OpReshape, [index], qnn.extra(positions.unsqueeze(1)))
            qnn.add(OpScatterNd, [data, points, updates], qnn.result(), reduction=reduction)
        else:
            axis = node.meta[QCOM_AXIS_ORDER].index(scatter.dim) if QCOM_AXIS_ORDER in node.meta else scatter.dim
            qnn.add(OpScatterElements, [data, index, updates], qnn.result(), axis=axis, reduction=reduction)
        return qnn.ops

    def _operands_are_encoded_like(self, node: Node, scatter: Scatter) -> bool:
        """Whether all are quantized or none. A mutable buffer has no Q of its own, and takes the result's."""
        encoding = node.meta.get(QCOM_QUANT_ATTRS)
        operands = [self.get_node(operand) for operand in scatter.operands]
        for operand in operands:
            is_input = is_mutable_buffer_input(operand, self.edge_program) or is_graph_input(operand, self.edge_program)
            if encoding and is_input and not operand.meta.get(QCOM_QUANT_ATTRS) and _only_read_by(operand, node):
                operand.meta[QCOM_QUANT_ATTRS] = dict(encoding)
        return all(bool(operand.meta.get(QCOM_QUANT_ATTRS)) == bool(encoding) for operand in operands)


def _has_qnn_form(scatter: Scatter) -> bool:
    index = scatter.index.meta["val"]
    fits = scatter.source_fits_index() if isinstance(scatter.source, Node) else scatter.is_static()
    # Beyond MAX_RANK the backend's check passes, and then its compiler crashes.
    has_reduction = scatter.reduce in _REDUCTIONS and scatter.include_self
    return fits and has_reduction and 1 <= index.dim() <= MAX_RANK and not scatter.is_empty()


def _only_read_by(operand: Node, node: Node) -> bool:
    """The destination of a `copy` is overwritten, not read."""
    return all(
        u is node or (is_op(u, torch.ops.aten.copy) and u.args[1] is not operand)
        for u in operand.users
        if u.op != "output"
    )


def _saturated(value: float, encoding: Encoding, node: Node) -> float:
    (low, high), nearest = encoding.range, encoding.saturate(value)
    if math.isfinite(value) and abs(nearest - value) > encoding.scale:
        warnings.warn(
            f"{describe(node)} writes {value:g}, outside its quantized range [{low:.4g}, {high:.4g}], so it will "
            f"write {nearest:.4g}. Quantize the model again after etnpu.install() to cover it.",
            stacklevel=1,
        )
    return nearest
