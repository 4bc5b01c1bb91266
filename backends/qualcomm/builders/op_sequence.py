"""Builds the QNN ops of one node, and the tensors between them."""

from __future__ import annotations

import enum
from typing import Any

import executorch.backends.qualcomm.python.PyQnnManagerAdaptor as qnn
import numpy as np
import torch
from executorch.backends.qualcomm.builders import qnn_constants as qnn_ops
from executorch.backends.qualcomm.builders.node_visitor import NodeVisitor
from executorch.backends.qualcomm.utils.constants import QCOM_DATA, QCOM_QUANT_ATTRS
from torch.fx import Node

NATIVE = qnn.Qnn_TensorType_t.QNN_TENSOR_TYPE_NATIVE
STATIC = qnn.Qnn_TensorType_t.QNN_TENSOR_TYPE_STATIC
_SCALARS: dict[type, tuple[Any, type]] = {
    bool: (qnn.Qnn_DataType_t.QNN_DATATYPE_BOOL_8, bool),
    int: (qnn.Qnn_DataType_t.QNN_DATATYPE_UINT_32, np.uint32),
    float: (qnn.Qnn_DataType_t.QNN_DATATYPE_FLOAT_32, np.float32),
}


class Binary(enum.IntEnum):
    """Operations of QNN's ElementWiseBinary."""

    DIVIDE = 2
    MOD = 12
    MULTIPLY = 13
    SUBTRACT = 18


class OpSequence:
    """Its methods take and return QNN's tensors. `ops` is what a builder returns."""

    def __init__(self, visitor: NodeVisitor, node: Node, wrappers: dict) -> None:
        self.visitor, self.node, self.wrappers = visitor, node, wrappers
        self.ops: list[Any] = []
        self._extras = 0

    def value(self, source: Node) -> torch.Tensor:
        """The node itself or one of its inputs, in the node's layout."""
        return self.visitor.get_tensor(self._holder(source), self.node)

    def tensor(self, source: Node, value: torch.Tensor | None = None) -> Any:
        value = self.value(source) if value is None else value
        return self.visitor.define_tensor(self._holder(source), self.node, value, NATIVE, self.wrappers)

    def result(self) -> Any:
        return self.tensor(self.node)

    def extra(self, value: torch.Tensor, kind: Any = NATIVE, *, encoded_like: Node | None = None) -> Any:
        """A tensor that has no node in the graph. A native one takes only the shape and type of `value`."""
        self._extras += 1
        stand_in = Node(self.node.graph, f"{self.node.name}@extra{self._extras}", "call_function", torch.empty, (), {})
        if encoded_like and (encoding := encoded_like.meta.get(QCOM_QUANT_ATTRS)):
            stand_in.meta[QCOM_QUANT_ATTRS] = encoding
        if kind == NATIVE:
            value = self.node.meta["val"].new_empty(value.shape, dtype=value.dtype)
        return self.visitor.define_tensor(stand_in, self.node, value, kind, self.wrappers)

    def temporary(self, dtype: torch.dtype, like: Node | None = None) -> Any:
        """An unquantized tensor of the node's shape, or of an input's."""
        return self.extra(self.value(like or self.node).to(dtype))

    def number(self, value: float) -> Any:
        return self.extra(torch.tensor([value], dtype=torch.float32), STATIC)

    def add(self, kind: Any, inputs: list[Any], output: Any, **parameters: float) -> Any:
        """`kind` is one of the classes in ExecuTorch's `qnn_constants`."""
        name = f"{self.node.name}@{len(self.ops)}" if self.ops else self.node.name
        op = qnn.PyQnnOpWrapper(name, qnn_ops.QNN_OP_PACKAGE_NAME_QTI_AISW, kind.op_name)
        op.AddInputTensors(inputs)
        op.AddOutputTensors([output])
        for parameter, value in parameters.items():
            data_type, convert = next(_SCALARS[each] for each in _SCALARS if isinstance(value, each))
            op.AddScalarParam(parameter, data_type, {QCOM_DATA: convert(value)})
        self.ops.append(op)
        return output

    def step(self, kind: Any, *inputs: Any, dtype: torch.dtype = torch.float32, **parameters: float) -> Any:
        return self.add(kind, list(inputs), self.temporary(dtype), **parameters)

    def binary(self, operation: Binary, a: Any, b: Any, output: Any) -> Any:
        return self.add(qnn_ops.OpElementWiseBinary, [a, b], output, operation=operation)

    def dequantized(self, source: Node) -> Any:
        return self.add(qnn_ops.OpDequantize, [self.tensor(source)], self.temporary(torch.float32, source))

    def quantized(self, real: Any) -> Any:
        """Ends the sequence."""
        return self.add(qnn_ops.OpQuantize, [real], self.result())

    def _holder(self, source: Node) -> Node:
        """An operand that is a DQ stands for its codes."""
        return source if source is self.node else self.visitor.get_node(source)
