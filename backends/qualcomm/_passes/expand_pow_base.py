"""Lowers around HTP's quantized ElementWisePower, which broadcasts its exponent but not its base."""

from __future__ import annotations

from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.qualcomm._passes.matching import same_shape
from etnpu.backends.transforms.rewrite.emitter import Emitter

_aten = exir_ops.edge.aten


class ExpandPowBase(PassBase):
    """Runs on a delegate's graph, after its Q and DQ nodes have become encodings."""

    def call(self, graph_module: GraphModule) -> PassResult:
        powers = graph_module.graph.find_nodes(op="call_function", target=_aten.pow.Tensor_Tensor)
        broadcasting = [power for power in powers if _broadcasts_quantized_base(power)]
        for power in broadcasting:
            emit, base, shape = Emitter(power), power.args[0], list(power.meta["val"].shape)
            encoding, base_shape = base.meta[QCOM_QUANT_ATTRS], list(base.meta["val"].shape)
            if missing := len(shape) - len(base_shape):
                base = emit(_aten.view_copy.default, base, [1] * missing + base_shape)
                base.meta[QCOM_QUANT_ATTRS] = encoding
            base = emit(_aten.expand_copy.default, base, shape)
            base.meta[QCOM_QUANT_ATTRS] = encoding
            power.update_arg(0, base)
        if broadcasting:
            graph_module.recompile()
        return PassResult(graph_module, bool(broadcasting))


def _broadcasts_quantized_base(power: Node) -> bool:
    base = power.all_input_nodes[0]
    return bool(base.meta.get(QCOM_QUANT_ATTRS)) and not same_shape(base.meta["val"].shape, power.meta["val"].shape)
