"""Lowers around HTP's Pad, which can leave zeros or stale data after the end of its last axis.

A select writes that border again. A concatenation is no way out: when quantized, one that appends a uniform
constant has the same fault, so it gets the same select.
"""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.qualcomm.builders.utils import get_parameter, is_mutable_buffer_input, is_parameter
from executorch.backends.qualcomm.serialization.qc_schema import HtpArch
from executorch.backends.qualcomm.utils.constants import QCOM_AXIS_ORDER, QCOM_QUANT_ATTRS, QCOM_SCALE, QCOM_ZERO_POINT
from executorch.exir.dialects._ops import ops as exir_ops
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.qualcomm._passes.matching import is_op
from etnpu.backends.qualcomm.builders.encoding import encoded_range, is_per_tensor
from etnpu.backends.transforms.rewrite.emitter import Emitter, arguments

_aten = exir_ops.edge.aten
_ON_V68 = "etnpu_pad_on_v68"
_KEEP_UNIFORM = ("aten::_to_copy", "aten::view_copy", "aten::expand_copy", "aten::permute_copy")


class RewritePadBorder(PassBase):
    """Runs once layouts are chosen, since the last axis of a tensor in NHWC is its channels."""

    def __init__(self, edge_program: ExportedProgram) -> None:
        self.edge_program = edge_program

    def call(self, graph_module: GraphModule) -> PassResult:
        find = graph_module.graph.find_nodes
        modified = [_rewrite_pad(pad) for pad in find(op="call_function", target=_aten.constant_pad_nd.default)]
        modified += [self._rewrite_cat(cat) for cat in find(op="call_function", target=_aten.cat.default)]
        if any(modified):
            graph_module.recompile()
        return PassResult(graph_module, any(modified))

    def _rewrite_cat(self, cat: Node) -> bool:
        given, dim = arguments(cat), _last_axis(cat)
        if not cat.meta.get(QCOM_QUANT_ATTRS) or given["dim"] % cat.meta["val"].dim() != dim:
            return False
        end = given["tensors"][-1]
        value = self._uniform_value(end)
        return value is not None and _select_border(cat, end.meta["val"].shape[dim], value)

    def _uniform_value(self, node: Node) -> float | None:
        while is_op(node, *_KEEP_UNIFORM):
            node = node.all_input_nodes[0]
        if node.target is _aten.full.default:
            return arguments(node)["fill_value"]
        if not is_parameter(node, self.edge_program) or is_mutable_buffer_input(node, self.edge_program):
            return None
        tensor, encoding = get_parameter(node, self.edge_program), node.meta.get(QCOM_QUANT_ATTRS)
        if not tensor.numel() or tensor.min() != tensor.max():
            return None
        if tensor.is_floating_point() or not encoding:
            return float(tensor.min())
        if not is_per_tensor(encoding):
            return None
        return (int(tensor.min()) - encoding[QCOM_ZERO_POINT]) * encoding[QCOM_SCALE]


def note_architecture(graph: Graph, arch: HtpArch) -> None:
    """V68's fp16 Pad is right, and it has no fp16 select. Preprocess does not tell its passes which HTP it is for."""
    for pad in graph.find_nodes(op="call_function", target=_aten.constant_pad_nd.default):
        pad.meta[_ON_V68] = arch == HtpArch.V68


def _last_axis(node: Node) -> int:
    return node.meta.get(QCOM_AXIS_ORDER, range(node.meta["val"].dim()))[-1]


def _rewrite_pad(pad: Node) -> bool:
    given = arguments(pad)
    value, amounts = given["value"], given["pad"]
    if value and (encoding := pad.meta.get(QCOM_QUANT_ATTRS)):
        low, high = encoded_range(encoding)
        value = min(max(value, low), high)
        pad.update_arg(2, value)
    if pad.meta.get(_ON_V68) and not pad.meta.get(QCOM_QUANT_ATTRS):
        return False
    after = 2 * (pad.meta["val"].dim() - _last_axis(pad)) - 1
    return after < len(amounts) and _select_border(pad, amounts[after], value)


def _select_border(node: Node, width: int, value: float) -> bool:
    """Overwrites the last `width` elements of the last axis."""
    result, dim = node.meta["val"], _last_axis(node)
    size = result.shape[dim]
    if width <= 0 or not all(isinstance(n, int) for n in (result.shape if result.dim() > 4 else [size])):
        return False
    emit = Emitter(node)

    def emit_alike(op: Any, *args: Any, **kwargs: Any) -> Node:
        new = emit(op, *args, **kwargs)
        new.meta = {**node.meta, "val": new.meta["val"]}  # with its layout and encoding
        return new

    along_dim = [size if d == dim else 1 for d in range(result.dim())]
    mask = (torch.arange(size) < size - width).view(along_dim)
    if result.dim() > 4:  # There HTP's select does not broadcast over the first axis.
        first = node.meta.get(QCOM_AXIS_ORDER, [0])[0]
        mask = mask.repeat_interleave(result.shape[first], first)
    is_inside = emit.constant(mask, "inside")
    padded = emit_alike(node.target, *node.args, **node.kwargs)
    border = emit_alike(_aten.full.default, list(mask.shape), value, dtype=result.dtype)
    emit.replace_with(emit_alike(_aten.where.self, is_inside, padded, border))
    return True
