"""Reads the bit widths of an op off a delegate's graph, whether its backend keeps Q and DQ nodes or folds them."""

from __future__ import annotations

import operator

from torch.fx import Node

from etnpu.exir.graph.encoding import FOLDED
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op, is_tensor
from etnpu.exir.graph.stored import Stored


def activation_bits(node: Node) -> int | None:
    """Of its result. None if that is not quantized."""
    results = [user for user in node.users if user.target is operator.getitem][:1] or [node]
    quantizers = (user for user in results[0].users if is_op(user, Kind.QUANTIZE))
    return next(filter(None, map(_bits, (node, *results, *quantizers))), None)


def weight_bits(node: Node, stored: Stored) -> int | None:
    """Of the largest quantized weight that it reads."""
    operands = (each for each in node.all_input_nodes if is_tensor(each) and _bits(each))
    weights = [
        each for each in operands if stored.is_weight(each.all_input_nodes[0] if is_op(each, Kind.CONVERSION) else each)
    ]
    return _bits(max(weights, key=lambda each: each.meta["val"].numel())) if weights else None


def _bits(node: Node) -> int | None:
    given = node.meta.get(FOLDED) or (Op(node).arguments if is_op(node, Kind.CONVERSION) else {})
    lowest, highest = given.get("quant_min"), given.get("quant_max")
    return (highest - lowest).bit_length() if isinstance(lowest, int) and isinstance(highest, int) else None
