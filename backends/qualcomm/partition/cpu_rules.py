"""What rules a node out of QNN before any builder is asked."""

from __future__ import annotations

import operator
from typing import Any

import torch
from executorch.backends.qualcomm.builders.node_visitor import PER_CHANNEL_ENCODING, QNN_TENSOR_TYPE_MAP
from executorch.backends.qualcomm.partition import utils as stock
from executorch.backends.qualcomm.serialization.qc_schema import HtpArch
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from etnpu.backends.qualcomm._passes.matching import same_shape
from etnpu.backends.qualcomm._passes.misread_axes import scaled_tile
from etnpu.backends.qualcomm._passes.missing_ops.average_pools import has_inexact_window
from etnpu.backends.qualcomm._passes.recompose_pad_maxpool2d import misses_end_padding
from etnpu.backends.transforms.rewrite.emitter import arguments
from etnpu.backends.transforms.rewrite.rules import base_name
from etnpu.exir.backend.reasons import Cause, Reason, cpu_reason, is_pinned
from etnpu.exir.passes.cpu_kernels import aten_op
from etnpu.exir.program.provenance import op_name

aten = torch.ops.aten

_CASTS = {"aten._to_copy.default", "dim_order_ops._to_dim_order_copy.default"}
_SCATTERS = {aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two}


def must_stay_on_cpu(node: Node) -> Reason | None:
    """Why an op's data types or shapes rule it out, before decomposition or after. None if they do not."""
    if is_pinned(node):
        return cpu_reason(node)
    if not _tensors(node):
        return Reason(Cause.SHAPE, "it computes or checks a size at run time")
    if aten_op(node) is None and node.target is not operator.getitem:
        return Reason(Cause.NO_BUILDER, "QNN has no control flow")
    if _has_unsupported_dtype(node):
        dtypes = {t.dtype for n in (node, *node.all_input_nodes) for t in _tensors(n)} - QNN_TENSOR_TYPE_MAP.keys()
        return Reason(Cause.DTYPE, f"QNN has no {', '.join(sorted(map(str, dtypes)))}")
    if any(t.dtype == torch.float64 for n in (node, *node.all_input_nodes) for t in _tensors(n)):
        return Reason(Cause.DTYPE, "QNN has no torch.float64, and would read its bytes as float32")
    if stock.has_data_dependent_shape(node):
        return Reason(Cause.SHAPE, "a size depends on the data")
    if any(not _tensors(source) for source in node.all_input_nodes):
        return Reason(Cause.SHAPE, "an argument is known only at run time")
    if any(_can_outgrow_example(size) for n in (node, *node.all_input_nodes) for t in _tensors(n) for size in t.shape):
        return Reason(Cause.SHAPE, "a dynamic size can exceed the example's, for which QNN sizes its graph")
    return None


def known_crash(node: Node) -> Reason | None:
    """Edge ops that HTP accepts one by one, and that then take the process down in its compiler."""
    op = aten_op(node)
    if any(tensor.numel() == 0 for tensor in _tensors(node)) and base_name(node) == "repeat":
        return Reason(Cause.SHAPE, "an empty repeat crashes HTP's compiler")
    if base_name(node) == "where" and node.meta["val"].dim() >= 5 and _broadcasts(node):
        return Reason(Cause.SHAPE, "a select of rank 5 that broadcasts crashes HTP's compiler")
    if op in _SCATTERS and node.meta["val"].dim() >= 5:
        return Reason(Cause.SHAPE, "a scatter of rank 5 crashes HTP's compiler")
    if op_name(node.target) in _CASTS and node.meta["val"].dtype == torch.int64 and node.meta["val"].dim() >= 5:
        return Reason(Cause.SHAPE, "a cast to int64 of rank 5 crashes HTP's compiler")
    return None


def known_wrong(node: Node, arch: HtpArch) -> Reason | None:
    """Edge ops with an argument that their builder or HTP ignores, and that no pass has rewritten."""
    name = base_name(node)
    if name == "elu" and not arguments(node)["scale"] == arguments(node)["input_scale"] == 1:
        return Reason(Cause.REJECTED, "QNN's Elu has no scales")
    if name in ("add", "sub") and arguments(node).get("alpha", 1) != 1:
        return Reason(Cause.REJECTED, "QNN's builder ignores alpha: multiply the operand instead")
    if name in ("avg_pool2d", "avg_pool3d") and has_inexact_window(node):
        return Reason(Cause.REJECTED, "HTP averages these windows wrongly")
    if name in ("mul", "div") and _is_float(node) and scaled_tile(node):
        return Reason(Cause.REJECTED, "HTP scales a tensor that is repeated along its last dim wrongly: scale it first")
    if name == "max_pool2d_with_indices" and _pads_mostly_at_the_start(node.all_input_nodes[0]):
        return Reason(Cause.REJECTED, "HTP loses the last column of a max pool that is padded more at the start")
    if name == "max_pool2d_with_indices" and _loses_float_padding(node, arch):
        return Reason(Cause.REJECTED, "HTP loses the value of the padding in this fp16 max pool")
    if name == "pow" and arch == HtpArch.V68 and _is_float(node) and _base_broadcasts(node):
        return Reason(Cause.REJECTED, "this HTP does not broadcast the base of an fp16 power")
    if name == "convolution" and _misreads_groups(node):
        return Reason(Cause.REJECTED, "HTP computes this grouped transposed convolution wrongly: use one group")
    if name in ("upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d") and _samples_elsewhere(node):
        return Reason(Cause.REJECTED, "QNN samples other positions at this scale: give an exact factor or a size")
    return None


def _is_float(node: Node) -> bool:
    return node.meta["val"].is_floating_point() and QCOM_QUANT_ATTRS not in node.meta


def _broadcasts(node: Node) -> bool:
    return any(1 < n.meta["val"].numel() < node.meta["val"].numel() for n in node.all_input_nodes)


def _base_broadcasts(power: Node) -> bool:
    return not same_shape(power.all_input_nodes[0].meta["val"].shape, power.meta["val"].shape)


def _pads_mostly_at_the_start(node: Node) -> bool:
    amounts = arguments(node)["pad"] if base_name(node) == "constant_pad_nd" else ()
    return any(start > end for start, end in zip(amounts[::2], amounts[1::2]))


def _loses_float_padding(pool: Node, arch: HtpArch) -> bool:
    source = pool.all_input_nodes[0]
    if base_name(source) != "constant_pad_nd" or not _is_float(source):
        return False
    pad = arguments(source)
    if arch == HtpArch.V68 and pad["value"] != 0:
        return True
    return misses_end_padding(arguments(pool), pad["pad"][::2])


def _misreads_groups(conv: Node) -> bool:
    named = arguments(conv)
    if not named["transposed"] or named["groups"] == 1:
        return False
    return conv.meta["val"].dim() == 5 or named["weight"].target in PER_CHANNEL_ENCODING


def _samples_elsewhere(node: Node) -> bool:
    """QNN takes the scale from the sizes. torch takes the given factor, although it rounds the result's size."""
    named = arguments(node)
    before, after = (n.meta["val"].shape[2:] for n in (node.all_input_nodes[0], node))
    if "align_corners" not in named and any(new % old for old, new in zip(before, after)):
        return True
    factors = named.get("scale_factors") or (named.get("scales_h"), named.get("scales_w"))
    inexact = (factor and abs(old * factor - new) > 1e-3 for old, new, factor in zip(before, after, factors))
    return not named.get("align_corners") and any(inexact)


def _has_unsupported_dtype(node: Node) -> bool:
    # QNN's edge passes fold Q and DQ into metadata. Until then, those ops are the only sign of an encoding.
    is_edge = isinstance(node.target, EdgeOpOverload)
    return stock.has_unsupported_dtype(node) and (is_edge or not stock._unsupported_dtypes_are_quantized(node))


def _can_outgrow_example(size: Any) -> bool:
    if not isinstance(size, torch.SymInt):
        return False
    symbol: Any = size.node
    return bool(symbol.shape_env.bound_sympy(symbol.expr).upper > symbol.hint)


def _tensors(node: Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    return (
        [value] if isinstance(value, torch.Tensor) else [t for t in tree_leaves(value) if isinstance(t, torch.Tensor)]
    )
