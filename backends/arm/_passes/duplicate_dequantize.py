"""Gives each quantized op a DQ of its own.

The quantizer does that too, but decomposing an op such as `unbind` makes one DQ feed several again. A shared DQ
ties its users to one partition, and if one of them is on the CPU, it takes the others there with it.
"""

from __future__ import annotations

from executorch.backends.arm.constants import DEQUANT_PER_CHANNEL_OP, DEQUANT_PER_TENSOR_OP, Q_OPS
from executorch.backends.arm.operator_support.tosa_supported_operators import is_quantized
from torch.fx import Graph, Node

from etnpu.exir.graph.builder import Builder

# Dynamic quantization is recognised by the one DQ that follows its Q, so that overload is left alone.
_STATIC_DEQUANTIZE = (DEQUANT_PER_TENSOR_OP, DEQUANT_PER_CHANNEL_OP)


def users_to_separate(node: Node) -> list[Node]:
    """The users that should read a copy. Float users go on sharing the node, since each copy would cost them a run."""
    if node.target not in _STATIC_DEQUANTIZE or len(node.users) < 2:
        return []
    quantized = [u for u in node.users if u.op == "call_function" and (u.target in Q_OPS or is_quantized(u))]
    return quantized[1:] if len(quantized) == len(node.users) else quantized


def duplicate_dequantize(graph: Graph) -> bool:
    """Returns whether the graph changed."""
    edges = [(node, user) for node in graph.nodes for user in users_to_separate(node)]
    for node, user in edges:
        user.replace_input_with(node, Builder(user).copy(node))
    return bool(edges)
