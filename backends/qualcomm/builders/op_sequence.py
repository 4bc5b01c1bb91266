"""Builds the QNN ops of a node that needs more than one."""

from __future__ import annotations

from typing import Any

import executorch.backends.qualcomm.python.PyQnnManagerAdaptor as qnn
import numpy as np
import torch
from executorch.backends.qualcomm.builders.node_visitor import QNN_TENSOR_TYPE_MAP, NodeVisitor
from executorch.backends.qualcomm.builders.qnn_constants import QNN_OP_PACKAGE_NAME_QTI_AISW
from executorch.backends.qualcomm.utils.constants import QCOM_DATA
from torch.fx import Node

_NATIVE = qnn.Qnn_TensorType_t.QNN_TENSOR_TYPE_NATIVE
_STATIC = qnn.Qnn_TensorType_t.QNN_TENSOR_TYPE_STATIC
_UNQUANTIZED = qnn.Qnn_QuantizationEncoding_t.QNN_QUANTIZATION_ENCODING_UNDEFINED
_SCALARS: dict[type, tuple[Any, type]] = {
    bool: (qnn.Qnn_DataType_t.QNN_DATATYPE_BOOL_8, bool),
    int: (qnn.Qnn_DataType_t.QNN_DATATYPE_UINT_32, np.uint32),
    float: (qnn.Qnn_DataType_t.QNN_DATATYPE_FLOAT_32, np.float32),
}


class OpSequence:
    def __init__(self, visitor: NodeVisitor, node: Node, wrappers: dict) -> None:
        self.visitor, self.node, self.wrappers = visitor, node, wrappers
        self.ops: list[Any] = []

    def tensor(self, source: Node) -> Any:
        """The QNN tensor of the node itself or of one of its inputs."""
        source = self.visitor.get_node(source)
        value = self.visitor.get_tensor(source, self.node)
        return self.visitor.define_tensor(source, self.node, value, _NATIVE, self.wrappers)

    def temporary(self, name: str, dtype: torch.dtype, like: Node | None = None) -> Any:
        """An unquantized tensor of the node's shape, or of an input's."""
        value = self.visitor.get_tensor(like or self.node, self.node)
        described: Any = QNN_TENSOR_TYPE_MAP[dtype], _UNQUANTIZED, {}, value.shape or torch.Size([1]), value
        return self.visitor.define_custom_tensor_wrapper(
            f"{self.node.name}@{name}", _NATIVE, *described, is_fake_tensor=True, nodes_to_wrappers=self.wrappers
        )

    def number(self, name: str, value: float) -> Any:
        described: Any = QNN_TENSOR_TYPE_MAP[torch.float32], _UNQUANTIZED, {}, 1, [1], [0], np.full(1, value, "float32")
        return qnn.TensorWrapper(f"{self.node.name}@{name}", _STATIC, *described, True)

    def add(self, op_type: str, inputs: list[Any], output: Any, **parameters: float) -> Any:
        op = qnn.PyQnnOpWrapper(f"{self.node.name}@{len(self.ops)}", QNN_OP_PACKAGE_NAME_QTI_AISW, op_type)
        op.AddInputTensors(inputs)
        op.AddOutputTensors([output])
        for name, value in parameters.items():
            data_type, convert = _SCALARS[type(value)]
            op.AddScalarParam(name, data_type, {QCOM_DATA: convert(value)})
        self.ops.append(op)
        return output
