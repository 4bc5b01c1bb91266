"""What rules a node out of QNN before any builder is asked."""

from __future__ import annotations

import operator

import torch
from executorch.backends.qualcomm.builders.node_visitor import QNN_TENSOR_TYPE_MAP
from executorch.backends.qualcomm.partition import utils as stock
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from etnpu._compat.private.exir import EdgeOpOverload
from etnpu._compat.private.qualcomm import unsupported_dtypes_are_quantized
from etnpu.exir.graph.kinds import aten_op
from etnpu.exir.graph.op import Op, is_static, tensors_of
from etnpu.exir.graph.reasons import Cause, Reason, cpu_reason, is_pinned

MOST_BYTES = 2**32 - 1

DYNAMIC = Reason(
    Cause.SHAPE, "a size is dynamic, and HTP compiles only static ones: lower one static method for each length"
)


def must_stay_on_cpu(node: Node) -> Reason | None:
    """Why an op's data types or shapes rule it out, before decomposition or after. None if they do not."""
    if is_pinned(node):
        return cpu_reason(node)
    if not tensors_of(node):
        return Reason(Cause.SHAPE, "it computes or checks a size at run time")
    if aten_op(node) is None and node.target is not operator.getitem:
        return Reason(Cause.NO_BUILDER, "QNN has no control flow")
    if _has_unsupported_dtype(node):
        dtypes = {t.dtype for t in Op(node).tensors} - QNN_TENSOR_TYPE_MAP.keys()
        return Reason(Cause.DTYPE, f"QNN has no {', '.join(sorted(map(str, dtypes)))}")
    if any(t.dtype == torch.float64 for t in Op(node).tensors):
        return Reason(Cause.DTYPE, "QNN has no torch.float64, and would read its bytes as float32")
    if stock.has_data_dependent_shape(node):
        return Reason(Cause.SHAPE, "a size depends on the data")
    if any(not tensors_of(source) for source in node.all_input_nodes):
        return Reason(Cause.SHAPE, "an argument is known only at run time")
    if any(not is_concrete_int(size) for t in Op(node).tensors for size in t.shape):
        return DYNAMIC
    return _has_unfit_size(node)


def _has_unfit_size(node: Node) -> Reason | None:
    # A batch norm returns empty statistics, which its builder leaves out.
    values = (tensors_of(n)[: 1 if "batch_norm" in Op(n).name else None] for n in (node, *node.all_input_nodes))
    tensors = [tensor for value in values for tensor in value if is_static(tensor)]
    if not all(t.numel() for t in tensors):
        return Reason(Cause.SHAPE, "an empty tensor crashes HTP's compiler")
    if any(t.numel() * t.itemsize > MOST_BYTES for t in tensors):
        return Reason(Cause.SHAPE, "a tensor has more bytes than QNN can count in 32 bits: work on it in parts")
    return None


def _has_unsupported_dtype(node: Node) -> bool:
    # QNN's edge passes fold Q and DQ into metadata. Until then, those ops are the only sign of an encoding.
    is_edge = isinstance(node.target, EdgeOpOverload)
    return stock.has_unsupported_dtype(node) and (is_edge or not unsupported_dtypes_are_quantized(node))
