"""Exact `floor_divide` of integers."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.qualcomm.builders.qnn_constants import OpElementWiseBinary
from torch.fx import Node

from etnpu.backends.qualcomm.builders.op_sequence import OpSequence

_DIVIDE, _MOD, _SUBTRACT = 2, 12, 18  # Operations of QNN's ElementWiseBinary.


def exact_on_integers(builder: Any) -> type:
    """HTP's integer division truncates, but its modulo is Python's, so `(a - a % b) / b` is the floor."""

    class FloorDivide(builder):
        def define_node(self, node: Node, nodes_to_wrappers: dict) -> Any:
            if node.meta["val"].dtype != torch.int32:
                return super().define_node(node, nodes_to_wrappers)
            sequence, binary = OpSequence(self, node, nodes_to_wrappers), OpElementWiseBinary.op_name
            a, b = map(sequence.tensor, node.args)  # type: ignore[arg-type]
            rest = sequence.add(binary, [a, b], sequence.temporary("rest", torch.int32), operation=_MOD)
            multiple = sequence.add(binary, [a, rest], sequence.temporary("multiple", torch.int32), operation=_SUBTRACT)
            sequence.add(binary, [multiple, b], sequence.tensor(node), operation=_DIVIDE)
            return sequence.ops

    return FloorDivide
