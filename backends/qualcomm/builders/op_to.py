"""A cast from integers to quantized values."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.qualcomm.builders.qnn_constants import OpCast, OpQuantize
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS
from torch.fx import Node

from etnpu.backends.qualcomm.builders.op_sequence import OpSequence


def quantizing_integers(builder: Any) -> type:
    """HTP's Cast takes the integers for quantized codes, so they go through float."""

    class To(builder):
        def define_node(self, node: Node, nodes_to_wrappers: dict) -> Any:
            source = self.get_node(node.args[0])
            quantizes = node.meta.get(QCOM_QUANT_ATTRS) and not source.meta.get(QCOM_QUANT_ATTRS)
            if not quantizes or source.meta["val"].dtype not in (torch.int32, torch.uint8, torch.int8, torch.int16):
                return super().define_node(node, nodes_to_wrappers)
            sequence = OpSequence(self, node, nodes_to_wrappers)
            real = sequence.add(OpCast.op_name, [sequence.tensor(source)], sequence.temporary("real", torch.float32))
            sequence.add(OpQuantize.op_name, [real], sequence.tensor(node))
            return sequence.ops

    return To
