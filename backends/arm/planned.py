"""Arm's quantizer, with each op in the format that is noted on it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from executorch.backends.arm import quantizer as arm
from executorch.backends.arm.quantizer.arm_quantizer_utils import NodeFinder, SharedQspecQuantizer
from executorch.backends.arm.quantizer.quantization_config import QuantizationConfig
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantizer import SharedQuantizationSpec

from etnpu._compat.private.arm import mark_node_as_quantized
from etnpu.backends.transforms.precision.formats import FLOAT, Format, format_of
from etnpu.exir.graph.op import Op

_CONFIGS = {"8a8w": arm.get_symmetric_quantization_config, "16a8w": arm.get_symmetric_a16w8_quantization_config}
SCHEMES = tuple(_CONFIGS)
# The smallest steps. Stock's 2**-12 for 16 bits leaves a tensor that peaks at 1 only 13 of them.
_SMALLEST_STEP = {"8a8w": 2.0**-16, "16a8w": 2.0**-22}


def planned_quantizer(quantizer: arm.TOSAQuantizer, scheme: str) -> arm.TOSAQuantizer:
    """`scheme` is for the ops without a note."""
    default = Format(scheme)
    quantizer.set_global(_config(scheme))
    for other in (*SCHEMES, FLOAT):
        if other != scheme:
            quantizer.set_node_finder(None if other == FLOAT else _config(other), _WithFormat(Format(other), default))
    quantizer.add_quantizer(_Tables(default))
    return quantizer


def _config(scheme: str) -> QuantizationConfig:
    """Stock's histograms clip the few large values on which a transformer depends."""
    config = _CONFIGS[scheme]()
    observer = MinMaxObserver.with_args(eps=_SMALLEST_STEP[scheme])
    spec = dataclasses.replace(config.input_activation, observer_or_fake_quant_ctr=observer)
    return dataclasses.replace(config, input_activation=spec, output_activation=spec)


@dataclasses.dataclass
class _WithFormat(NodeFinder):
    wanted: Format
    default: Format

    def find_nodes(self, model: GraphModule) -> Iterator[Node]:
        return (node for node in model.graph.nodes if format_of(node, self.default) == self.wanted)


class _Tables(SharedQspecQuantizer):
    """Stock gives a table the format of the op that reads its rows."""

    def __init__(self, default: Format) -> None:
        super().__init__(targets=[])
        self._default = default

    def annotate(self, model: GraphModule) -> None:
        for op in map(Op, model.graph.nodes):
            scheme = format_of(op.node, self._default).scheme
            if op.name == "index_select" and op.dtype.is_floating_point and op.source.is_weight and scheme != FLOAT:
                inputs = {op["self"]: _config(scheme).input_activation}
                mark_node_as_quantized(op.node, inputs, SharedQuantizationSpec((op["self"], op.node)), True)
