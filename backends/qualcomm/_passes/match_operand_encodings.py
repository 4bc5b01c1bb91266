"""Converts the operands of ops that copy or add raw codes to the encoding of their result."""

from __future__ import annotations

import torch
from executorch.backends.qualcomm.utils.constants import QCOM_ENCODING, QCOM_QUANT_ATTRS, QCOM_REQUANTIZE
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu._compat.private.exir import exir_ops
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.kinds import Kind, edge_ops, is_op
from etnpu.exir.graph.op import Op, shape_of
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten

# HTP converts for some joins and views by itself, but whether it does depends on their shapes and neighbours.
_ON_RAW_CODES = (
    *(*edge_ops(Kind.MOVE | Kind.JOIN | Kind.PAD), aten.maximum, aten.minimum),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_put),
)


class MatchOperandEncodings(PassBase):
    """Asks `InsertRequantize`, which runs next, for the conversions.

    ExecuTorch's own bookkeeping misses those after a sigmoid, after a constant, and for a DQ's second user.
    """

    def __init__(self, edge_program: ExportedProgram) -> None:
        self.edge_program = edge_program

    def call(self, graph_module: GraphModule) -> PassResult:
        stored = Stored(graph_module, self.edge_program)
        for node in graph_module.graph.nodes:
            if node.meta.get(QCOM_QUANT_ATTRS) and is_op(node, *_ON_RAW_CODES):
                for operand in node.all_input_nodes:
                    if not _is_converted_by_htp(Op(operand, stored), node):
                        _convert(operand, node)
        return PassResult(graph_module, False)


def _is_converted_by_htp(operand: Op, node: Node) -> bool:
    """In 8 bits, it fails to compile a constant bound for each element if both operands have the result's encoding."""
    return is_op(node, aten.maximum, aten.minimum) and operand.is_weight and operand.shape == shape_of(node)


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
