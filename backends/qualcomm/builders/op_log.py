"""The logarithm of 16-bit values."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.qualcomm.builders.qnn_constants import OpDequantize, OpElementWiseLog, OpQuantize
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS
from torch.fx import Node

from etnpu.backends.qualcomm.builders.encoding import encoded_range, is_16_bit
from etnpu.backends.qualcomm.builders.op_sequence import OpSequence

_SMALL_RANGE = 256  # The fault was seen up to 41, and not from 100 on.


def in_float_on_small_ranges(builder: Any) -> type:
    """When the operand's range is small, HTP's 16-bit Log returns the lowest code for every element."""

    class Log(builder):
        def define_node(self, node: Node, nodes_to_wrappers: dict) -> Any:
            source = self.get_node(node.args[0])
            if not node.meta.get(QCOM_QUANT_ATTRS) or not _is_affected(source.meta.get(QCOM_QUANT_ATTRS)):
                return super().define_node(node, nodes_to_wrappers)
            sequence = OpSequence(self, node, nodes_to_wrappers)
            real = sequence.add(OpDequantize.op_name, [sequence.tensor(source)], sequence.temporary("x", torch.float32))
            log = sequence.add(OpElementWiseLog.op_name, [real], sequence.temporary("log", torch.float32))
            sequence.add(OpQuantize.op_name, [log], sequence.tensor(node))
            return sequence.ops

    return Log


def _is_affected(encoding: Any) -> bool:
    return is_16_bit(encoding) and encoded_range(encoding)[1] < _SMALL_RANGE
