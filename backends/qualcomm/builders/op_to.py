"""A cast from integers to quantized values."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.qualcomm.builders.qnn_constants import OpCast, OpQuantize
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS
from torch.fx import Node

from etnpu.backends.qualcomm.builders.op_sequence import OpSequence
from etnpu.backends.transforms.rules import dtype_of, is_integer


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
                whole = sequence.add(OpCast.op_name, [whole], sequence.temporary("narrow", torch.int32))
            real = sequence.add(OpCast.op_name, [whole], sequence.temporary("real", torch.float32))
            sequence.add(OpQuantize.op_name, [real], sequence.tensor(node))
            return sequence.ops

    return To
