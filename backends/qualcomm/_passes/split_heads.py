"""Where attention costs HTP less one head at a time."""

from __future__ import annotations

import math

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from etnpu.backends.qualcomm._passes.propagate_view_copy_permute_pass import PropagateHtpViewCopyPermutePass
from etnpu.backends.qualcomm.utils.target import Target
from etnpu.backends.transforms.layout.op_frame import Frame
from etnpu.backends.transforms.split_heads import Attention, SplitHeadsPass
from etnpu.exir.graph.op import shape_of

# Below this many elements in its matmuls, a layer gains a few microseconds at most, and lowering takes longer.
LEAST_ELEMENTS = 32_768


class SplitHtpHeads(SplitHeadsPass):
    def __init__(self, edge_program: ExportedProgram, target: Target | None = None) -> None:
        super().__init__(PropagateHtpViewCopyPermutePass(edge_program))
        self.target = target or Target()
        self._spare_ops = 0

    def call(self, graph_module: GraphModule) -> PassResult:
        if self.target.dumps_tensors:  # The debugger compares each tensor with the edge graph's.
            return PassResult(graph_module, False)
        ops = sum(node.op == "call_function" for node in graph_module.graph.nodes)
        self._spare_ops = self.target.options.max_delegate_ops - ops
        return super().call(graph_module)

    def pays(self, attention: Attention) -> bool:
        operands = (each for matmul in attention.matmuls for each in matmul.all_input_nodes)
        if self.target.splits_all_heads:
            return True
        added = attention.heads.number * (attention.ops + 2 * len(attention.matmuls))
        is_small = sum(math.prod(shape_of(operand)) for operand in operands) < LEAST_ELEMENTS
        if is_small or attention.is_partial or added > self._spare_ops:
            return False
        self._spare_ops -= added
        return True

    def accepts(self, node: Node, old: Frame, new: Frame) -> bool:
        return new.rank <= old.rank
