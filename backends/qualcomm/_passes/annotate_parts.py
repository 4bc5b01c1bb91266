"""Gives the pieces of a decomposed `unbind` or `stack` the encoding of the tensor that is split or made."""

from __future__ import annotations

from typing import Any

from executorch.backends.qualcomm import _passes as stock
from executorch.backends.qualcomm._passes.utils import get_quant_attrs
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS
from torch.fx import GraphModule, Node
from torch.fx.passes.utils.source_matcher_utils import get_source_partitions

from etnpu.backends.transforms.rewrite.op import dtype_of, is_tensor
from etnpu.exir.encoding import is_dequantize, is_quantize


class AnnotateUnbind(stock.AnnotateUnbind):
    def _annotate_unbind(self, graph_module: GraphModule) -> None:
        """Stock aborts on one that reads only constants."""
        for part in _parts(self, graph_module):
            if part.input_nodes and is_dequantize(part.input_nodes[0]):
                _encode(self, part.nodes, part.input_nodes[0].args[0])


class AnnotateStack(stock.AnnotateStack):
    def _annotate_stack(self, graph_module: GraphModule) -> None:
        """Stock aborts on one that nothing reads."""
        for part in _parts(self, graph_module):
            if part.output_nodes and is_quantize(reader := next(iter(part.output_nodes[0].users))):
                _encode(self, part.nodes, reader)


def _parts(step: Any, module: GraphModule) -> list[Any]:
    return [part for parts in get_source_partitions(module.graph, step._SOURCE_OPS).values() for part in parts]


def _encode(step: Any, nodes: list[Node], like: Node) -> None:
    """Not a mask or an integer, which a cast among the pieces may read."""
    notes = get_quant_attrs(step.edge_program, like)
    for node in nodes:
        if not is_tensor(node) or dtype_of(node).is_floating_point:
            node.meta[QCOM_QUANT_ATTRS] = notes.copy()
