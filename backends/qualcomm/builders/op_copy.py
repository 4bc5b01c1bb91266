"""Lets a `copy` be a delegate's output or a buffer's new value, which ExecuTorch's builder never declares it as."""

from __future__ import annotations

from typing import Any

from executorch.backends.qualcomm.builders.utils import is_graph_output
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS
from torch.fx import Node

from etnpu.backends.qualcomm.builders.op_sequence import OpSequence


def declaring_outputs(builder: Any) -> type:
    """The builder reuses a tensor that is already defined under the node's name."""

    class Copy(builder):
        def define_node(self, node: Node, nodes_to_wrappers: Any) -> Any:
            if is_graph_output(node):
                if encoding := self.get_node(node.args[1]).meta.get(QCOM_QUANT_ATTRS):
                    node.meta[QCOM_QUANT_ATTRS] = dict(encoding)
                OpSequence(self, node, nodes_to_wrappers).result()
            return super().define_node(node, nodes_to_wrappers)

    return Copy
