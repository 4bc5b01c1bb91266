"""Rank reduction to HTP's limits: five dims, and four for many ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etnpu.backends.transforms.rank_rules import base_name
from etnpu.backends.transforms.reduce_rank import ReduceRank

# What HTP's check refuses at rank 5 in fp16 or in 8a8w, and then ops that are lowered to some of those.
_AT_MOST_FOUR = frozenset(
    [
        "tanh",
        "gelu",
        "log",
        "sqrt",
        "sin",
        "cos",
        "neg",
        "floor",
        "ceil",
        "round",
        "sign",
        "atan",
        "elu",
        "hardswish",
        "hardsigmoid",
        "maximum",
        "minimum",
        "bitwise_or",
        "log_softmax",
        "_log_softmax",
        "cumsum",
        "argmax",
        "argmin",
        "topk",
        "layer_norm",
        "native_layer_norm",
        "rms_norm",
        "pixel_shuffle",
        "pixel_unshuffle",
        "__or__",
        "bitwise_and",
        "__and__",
        "bitwise_xor",
        "__xor__",
        "softplus",
        "mish",
        "selu",
        "celu",
        "log_sigmoid",
        "log2",
        "log10",
        "log1p",
        "tan",
        "asin",
        "acos",
        "atan2",
        "trunc",
        "remainder",
        "fmod",
        "floor_divide",
        "repeat_interleave",
    ]
)
_CASTS = frozenset({"to", "_to_copy", "_to_dim_order_copy", "type_as"})


class ReduceHtpRank(ReduceRank):
    def max_rank_of(self, node: Node) -> int:
        name = base_name(node) if hasattr(node.target, "_schema") else None
        to_integer = name in _CASTS and node.meta["val"].dtype in (torch.int32, torch.int64)
        return 4 if name in _AT_MOST_FOUR or to_integer else super().max_rank_of(node)


def after_reducing_rank(call: Callable[[Any, GraphModule], Any]) -> Callable[[Any, GraphModule], Any]:
    """For what only decomposition shows, such as the views inside `einsum`.

    Extends an edge pass that runs after the fusions, and while quantize and dequantize are still nodes.
    """

    def reduce_then_call(self: Any, graph_module: GraphModule) -> Any:
        ReduceHtpRank()(graph_module)
        return call(self, graph_module)

    return reduce_then_call
