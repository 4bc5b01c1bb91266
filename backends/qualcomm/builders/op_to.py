"""Casts between integers and quantized values."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.qualcomm.builders import qnn_constants as qnn
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS, QCOM_SCALE
from torch.fx import Node

from etnpu.backends.qualcomm.builders.encoding import is_16_bit, is_per_tensor
from etnpu.backends.qualcomm.builders.op_sequence import OpSequence
from etnpu.backends.transforms.rewrite.rules import dtype_of, is_integer


def quantizing_integers(builder: Any) -> type:
    """HTP's Cast takes the integers for quantized codes, so they go through float."""

    class To(builder):
        def define_node(self, node: Node, nodes_to_wrappers: dict) -> Any:
            source = self.get_node(node.args[0])
            quantizes = node.meta.get(QCOM_QUANT_ATTRS) and not source.meta.get(QCOM_QUANT_ATTRS)
            if not quantizes or not is_integer(dtype_of(source)):
                return super().define_node(node, nodes_to_wrappers)
            sequence = OpSequence(self, node, nodes_to_wrappers)
            whole = sequence.tensor(source)
            if dtype_of(source) == torch.int64:  # HTP casts this only to int32.
                whole = sequence.add(qnn.OpCast.op_name, [whole], sequence.temporary("narrow", torch.int32))
            real = sequence.add(qnn.OpCast.op_name, [whole], sequence.temporary("real", torch.float32))
            sequence.add(qnn.OpQuantize.op_name, [real], sequence.tensor(node))
            return sequence.ops

    return To


def truncating_quantized_values(builder: Any) -> type:
    """HTP's Cast rounds to nearest, where PyTorch's drops the fraction."""

    class To(builder):
        def define_node(self, node: Node, nodes_to_wrappers: dict) -> Any:
            source = self.get_node(node.args[0])
            encoding = source.meta.get(QCOM_QUANT_ATTRS)
            is_to_integer = is_integer(dtype_of(node)) and not node.meta.get(QCOM_QUANT_ATTRS)
            if not (encoding and is_per_tensor(encoding) and is_to_integer) or is_16_bit(encoding):
                return super().define_node(node, nodes_to_wrappers)  # HTP refuses 16 bits, so the CPU casts those.
            sequence = OpSequence(self, node, nodes_to_wrappers)

            def step(op: Any, *inputs: Any) -> Any:
                return sequence.add(op.op_name, list(inputs), sequence.temporary(op.op_name, torch.float32))

            real = step(qnn.OpDequantize, sequence.tensor(source))
            # Quantizing can leave a whole number up to half a step short, and that must not cost it one.
            slack = sequence.number("slack", min(encoding[QCOM_SCALE], 1.0) / 2)
            size = step(qnn.OpElementWiseFloor, step(qnn.OpElementWiseAdd, step(qnn.OpElementWiseAbs, real), slack))
            whole = step(qnn.OpElementWiseMultiply, size, step(qnn.OpElementWiseSign, real))
            if dtype_of(node) == torch.int64:
                whole = sequence.add(qnn.OpCast.op_name, [whole], sequence.temporary("narrow", torch.int32))
            sequence.add(qnn.OpCast.op_name, [whole], sequence.tensor(node))
            return sequence.ops

    return To
