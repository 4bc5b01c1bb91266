"""Makes a `clone` between two encodings a cast, which lowers to QNN's Convert.

ExecuTorch would drop the clone and note the conversion under the name of one consumer. That misses the other
consumers, and goes stale when a later pass renames nodes.
"""

from __future__ import annotations

from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import GraphModule, Node

from etnpu.backends.qualcomm._passes.matching import is_op

_CLONE = exir_ops.edge.dim_order_ops._clone_dim_order.default


def keep_conversions(graph_module: GraphModule) -> bool:
    """Runs on edge graphs, while they still have their Q and DQ nodes."""
    conversions = list(filter(_converts, graph_module.graph.find_nodes(op="call_function", target=_CLONE)))
    for clone in conversions:
        with clone.graph.inserting_before(clone):
            cast = clone.graph.call_function(exir_ops.edge.aten._to_copy.default, clone.args)
        clone.replace_all_uses_with(cast, propagate_meta=True)
        clone.graph.erase_node(clone)
    return bool(conversions)


def _converts(clone: Node) -> bool:
    dequantize = clone.all_input_nodes[0]
    return is_op(dequantize, "quantized_decomposed::dequantize_per_tensor") and all(
        is_op(user, "quantized_decomposed::quantize_per_tensor") and user.args[1:] != dequantize.args[1:]
        for user in clone.users
    )
