"""ExecuTorch's fusions, with the checks that they lack."""

from __future__ import annotations

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from etnpu._compat.private.qualcomm import hadamard_matrix, stock
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.op import Op

_HADAMARD_TOLERANCE = 1e-4  # relative to the size of an entry


class RecomposeHadamard(stock.RecomposeHadamard):
    """ExecuTorch compares the weight to within an absolute 1e-4, which any small enough matrix passes."""

    def _is_hadamard_transform(self, graph_module: GraphModule, node: Node) -> bool:
        if not super()._is_hadamard_transform(graph_module, node):
            return False
        values = Op(node.all_input_nodes[-1]).constant
        if values is None or (values.dim() == 4 and Op(node).source.rank != 4):
            return False  # Without a batch, channels are not in dim 1.
        values = values.detach().flatten(1).double()
        size = values[0, 0].abs()
        hadamard = hadamard_matrix(len(values), values.device, values.dtype) * size
        return len(values) > 1 and bool(size > 0 and (values - hadamard).abs().max() <= _HADAMARD_TOLERANCE * size)


class FuseBatchNormWithConv(stock.FuseBatchNormWithConv):
    """ExecuTorch checks that the two weights are constant, but not the biases or the statistics."""

    def call(self, graph_module: GraphModule) -> PassResult:
        if not any("batch_norm" in Op(node).name for node in graph_module.graph.nodes):
            return PassResult(graph_module, False)  # Stock would retrace the graph.
        self._stored = stored_values(graph_module, self.exported_program)
        return super().call(graph_module)

    def can_fuse(self, conv: Node, bn: Node, program: ExportedProgram) -> bool:
        folded = [n for n in (*conv.args[1:3], *bn.args[1:5]) if isinstance(n, Node)]
        is_constant = all(map(self._stored.is_weight, folded))
        return super().can_fuse(conv, bn, program) and not Op(bn).get("training") and is_constant
