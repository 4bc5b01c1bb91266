"""Bicubic resizing of 16-bit values."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.qualcomm.builders.qnn_constants import OpDequantize, OpQuantize, OpResize
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS
from torch.fx import Node

from etnpu.backends.qualcomm.builders.encoding import is_16_bit
from etnpu.backends.qualcomm.builders.op_sequence import OpSequence

_CUBIC, _PYTORCH_HALF_PIXEL, _ALIGN_CORNERS = 2, 1, 2  # Modes of QNN's Resize.
_PYTORCH_CUBIC_COEFFICIENT = -0.75


def in_float_at_even_factors(builder: Any) -> type:
    """At factors such as 2 and 4, HTP's 16-bit bicubic Resize returns one value for most elements."""

    class Resize(builder):
        def define_node(self, node: Node, nodes_to_wrappers: dict) -> Any:
            source = self.get_node(node.args[0])
            sizes = zip(source.meta["val"].shape[2:], node.meta["val"].shape[2:])
            if not is_16_bit(node.meta.get(QCOM_QUANT_ATTRS)) or any(new % (2 * old) for old, new in sizes):
                return super().define_node(node, nodes_to_wrappers)
            sequence = OpSequence(self, node, nodes_to_wrappers)
            real = sequence.temporary("x", torch.float32, like=source)
            sequence.add(OpDequantize.op_name, [sequence.tensor(source)], real)
            resized = sequence.add(
                OpResize.op_name,
                [real],
                sequence.temporary("resized", torch.float32),
                exclude_outside=False,
                transformation_mode=_ALIGN_CORNERS if node.args[2] else _PYTORCH_HALF_PIXEL,
                interpolation_mode=_CUBIC,
                cubic_coeff=_PYTORCH_CUBIC_COEFFICIENT,
            )
            sequence.add(OpQuantize.op_name, [resized], sequence.tensor(node))
            return sequence.ops

    return Resize
