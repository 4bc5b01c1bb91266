"""Products of integers."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.qualcomm.builders.qnn_constants import OpElementWiseBinary
from torch.fx import Node

from etnpu.backends.qualcomm.builders.op_sequence import OpSequence

_MULTIPLY = 13  # An operation of QNN's ElementWiseBinary.


def generic_on_integers(builder: Any) -> type:
    """HTP checks an int32 ElementWiseMultiply's rank against an address, so about half of all processes refuse it."""

    class Mul(builder):
        def define_node(self, node: Node, nodes_to_wrappers: dict) -> Any:
            if node.meta["val"].dtype != torch.int32:
                return super().define_node(node, nodes_to_wrappers)
            sequence = OpSequence(self, node, nodes_to_wrappers)
            operands = list(map(sequence.tensor, node.args))  # type: ignore[arg-type]
            sequence.add(OpElementWiseBinary.op_name, operands, sequence.tensor(node), operation=_MULTIPLY)
            return sequence.ops

    return Mul
