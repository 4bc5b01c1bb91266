"""Converts the operands of ops that copy or add raw codes to the encoding of their result."""

from __future__ import annotations

import torch
from executorch.backends.qualcomm.utils.constants import QCOM_ENCODING, QCOM_QUANT_ATTRS, QCOM_REQUANTIZE
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.transforms.rewrite.op import Op, is_op
from etnpu.exir.encoding import Encoding
from etnpu.exir.program.provenance import origins

aten = torch.ops.aten

_ON_RAW_CODES = aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_put, aten.constant_pad_nd


class MatchOperandEncodings(PassBase):
    """Asks `InsertRequantize`, which runs next, for the conversions.

    ExecuTorch's own bookkeeping misses those after a sigmoid, after a constant, and for a DQ's second user.
    """

    def call(self, graph_module: GraphModule) -> PassResult:
        for node in graph_module.graph.nodes:
            if node.meta.get(QCOM_QUANT_ATTRS) and _works_on_raw_codes(node):
                for operand in node.all_input_nodes:
                    _convert(operand, node)
        return PassResult(graph_module, False)


def _works_on_raw_codes(node: Node) -> bool:
    if is_op(node, aten.view_copy, aten.slice_copy):
        return any(origin.startswith("aten.scatter") for origin in origins(node))
    if is_op(node, aten.cat):  # HTP converts the parts itself, but was seen not to in joins of these kinds.
        op = Op(node)
        return op.rank >= 5 or op.shape[-1] == 1 or len(node.all_input_nodes) < len(op["tensors"])
    return is_op(node, *_ON_RAW_CODES)


def _convert(operand: Node, node: Node) -> None:
    own, wanted = (Encoding.of_notes(each.meta.get(QCOM_QUANT_ATTRS)) for each in (operand, node))
    if not own or not wanted:
        return
    conversions = {user: to for user, to in operand.meta.pop(QCOM_REQUANTIZE, {}).items() if user != node.name}
    if own != wanted:
        quantize = exir_ops.edge.quantized_decomposed.quantize_per_tensor.default
        conversions[node.name] = {**node.meta[QCOM_QUANT_ATTRS], QCOM_ENCODING: quantize}
    if conversions:
        operand.meta[QCOM_REQUANTIZE] = conversions
