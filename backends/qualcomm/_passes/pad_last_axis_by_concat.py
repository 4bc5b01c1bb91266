"""Lowers around HTP's Pad, which can write 0 in place of the value after the end of its last axis."""

from __future__ import annotations

from typing import Any

from executorch.backends.qualcomm.utils.constants import QCOM_AXIS_ORDER, QCOM_QUANT_ATTRS
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.qualcomm.builders.encoding import encoded_range
from etnpu.backends.transforms.emitter import Emitter, arguments

_PAD = exir_ops.edge.aten.constant_pad_nd.default


class PadLastAxisByConcat(PassBase):
    """Runs once layouts are chosen, since the last axis of a tensor in NHWC is its channels."""

    def call(self, graph_module: GraphModule) -> PassResult:
        pads = graph_module.graph.find_nodes(op="call_function", target=_PAD)
        modified = sum(map(_split, [pad for pad in pads if arguments(pad)["value"] != 0])) > 0
        if modified:
            graph_module.recompile()
        return PassResult(graph_module, modified)


def _split(pad: Node) -> bool:
    given, result = arguments(pad), pad.meta["val"]
    value, amounts = given["value"], list(given["pad"])
    if encoding := pad.meta.get(QCOM_QUANT_ATTRS):
        low, high = encoded_range(encoding)
        value = min(max(value, low), high)
        pad.update_arg(2, value)
    dim = pad.meta.get(QCOM_AXIS_ORDER, range(result.dim()))[-1]
    after = 2 * (result.dim() - dim) - 1
    if after >= len(amounts) or amounts[after] <= 0 or not all(isinstance(size, int) for size in result.shape):
        return False

    emit = Emitter(pad)
    shape = [amounts[after] if d == dim else size for d, size in enumerate(result.shape)]
    amounts[after] = 0

    def emit_like_pad(op: Any, *args: Any, **kwargs: Any) -> Node:
        node = emit(op, *args, **kwargs)
        node.meta = {**pad.meta, "val": node.meta["val"]}  # with its layout and encoding
        return node

    rest = emit_like_pad(_PAD, given["self"], amounts, value) if any(amounts) else given["self"]
    end = emit_like_pad(exir_ops.edge.aten.full.default, shape, value, dtype=result.dtype)
    emit.replace_with(emit_like_pad(exir_ops.edge.aten.cat.default, [rest, end], dim))
    return True
