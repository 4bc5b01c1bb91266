"""Makes the QNN ops and tensors that have no node of their own in the graph."""

from __future__ import annotations

from typing import Any

import executorch.backends.qualcomm.python.PyQnnManagerAdaptor as PyQnnManager
import numpy as np
import torch
from executorch.backends.qualcomm.builders.qnn_constants import QNN_OP_PACKAGE_NAME_QTI_AISW
from executorch.backends.qualcomm.utils.constants import QCOM_DATA, QCOM_QUANT_ATTRS
from torch.fx import Node

NATIVE = PyQnnManager.Qnn_TensorType_t.QNN_TENSOR_TYPE_NATIVE
STATIC = PyQnnManager.Qnn_TensorType_t.QNN_TENSOR_TYPE_STATIC


def extra_tensor(node: Node, role: str, like: Node | None = None) -> Node:
    """A stand-in that `define_tensor` takes, with the encoding of `like`."""
    tensor = Node(node.graph, f"{node.name}_{role}", "call_function", torch.empty, (), {})
    if like and (encoding := like.meta.get(QCOM_QUANT_ATTRS)):
        tensor.meta[QCOM_QUANT_ATTRS] = encoding
    return tensor


def make_op(name: str, kind: str, inputs: list[Any], output: Any, params: dict[str, int] | None = None) -> Any:
    op = PyQnnManager.PyQnnOpWrapper(name, QNN_OP_PACKAGE_NAME_QTI_AISW, kind)
    op.AddInputTensors(inputs)
    op.AddOutputTensors([output])
    for param, value in (params or {}).items():
        op.AddScalarParam(param, PyQnnManager.Qnn_DataType_t.QNN_DATATYPE_UINT_32, {QCOM_DATA: np.uint32(value)})
    return op
