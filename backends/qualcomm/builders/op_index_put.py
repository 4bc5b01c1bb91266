"""Keeps the encoding of `index_put`'s data, which ExecuTorch's builder replaces with the result's."""

from __future__ import annotations

from typing import Any

from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS
from torch.fx import Node


def keeping_data_encoding(builder: Any) -> type:
    """Replacing it would coarsen the data's other consumers, and misread the codes of a constant."""

    class IndexPut(builder):
        def define_node(self, node: Node, nodes_to_wrappers: Any) -> Any:
            data = self.get_node(node.args[0])
            own = data.meta.get(QCOM_QUANT_ATTRS)
            try:
                return super().define_node(node, nodes_to_wrappers)
            finally:
                if own:
                    data.meta[QCOM_QUANT_ATTRS] = own

    return IndexPut
