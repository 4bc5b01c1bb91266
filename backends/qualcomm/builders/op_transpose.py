"""Hands QNN no Transpose that leaves every dim where it is."""

from __future__ import annotations

from typing import Any

from executorch.backends.qualcomm.builders.qnn_constants import OpReshape
from executorch.backends.qualcomm.builders.utils import is_graph_output
from executorch.backends.qualcomm.utils.constants import QCOM_INSERTED_PERMUTE
from torch.fx import Node

from etnpu.backends.qualcomm.builders.op_sequence import OpSequence
from etnpu.backends.qualcomm.builders.tensor_encoding import keeps_encoding


def eliding_identities(stock: Any) -> type:
    """Extends the builder of `permute_copy`."""

    class Transpose(stock):
        """An identity that a layout pass left is another name for its input, or a Reshape if it must be a tensor."""

        def define_node(self, node: Node, nodes_to_wrappers: Any) -> Any:
            source, order = self.get_node(node.args[0]), list(node.args[1])  # type: ignore[arg-type]
            is_identity = QCOM_INSERTED_PERMUTE in node.meta and order == list(range(len(order)))
            if not (is_identity and keeps_encoding(node, source)):
                return super().define_node(node, nodes_to_wrappers)
            qnn, value = OpSequence(self, node, nodes_to_wrappers), self.get_tensor(source, source)
            tensor = qnn.tensor(source, value)
            if not (is_graph_output(node) or self.enable_tensor_dump):
                nodes_to_wrappers[node.name] = {0: tensor}
                return None
            qnn.add(OpReshape, [tensor], qnn.tensor(node, node.meta["val"].new_empty(value.shape)))
            return qnn.ops

    return Transpose
