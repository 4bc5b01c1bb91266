"""The encoding with which a node's tensor reaches QNN."""

from __future__ import annotations

import operator
from typing import Any

from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS, QCOM_QUANT_MAX, QCOM_QUANT_MIN
from torch.fx import Node

from etnpu._compat.private.torch import tree_leaves
from etnpu.exir.graph.encoding import Encoding


def encoding_of(tensor: Node) -> dict[str, Any] | None:
    """The results of one op all get the op's encoding from its builder, whatever their getitems say."""
    own = tensor.meta.get(QCOM_QUANT_ATTRS)
    if own and tensor.target is operator.getitem:
        return tensor.all_input_nodes[0].meta.get(QCOM_QUANT_ATTRS) or own
    return own


def keeps_encoding(node: Node, source: Node) -> bool:
    ours, theirs = encoding_of(node), encoding_of(source)
    if not ours or not theirs:
        return not (ours or theirs)
    return ours is theirs or Encoding.of_notes(ours) == Encoding.of_notes(theirs) is not None


def element_bytes(tensor: Node) -> int:
    """As HTP holds it, which for every float is fp16. Of several results, the first."""
    if encoding := encoding_of(tensor):
        return ((encoding[QCOM_QUANT_MAX] - encoding[QCOM_QUANT_MIN]).bit_length() + 7) // 8
    value = tree_leaves(tensor.meta["val"])[0]
    return 2 if value.is_floating_point() else value.element_size()
