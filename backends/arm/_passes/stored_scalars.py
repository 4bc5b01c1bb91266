"""Stock turns each stored tensor of rank 0 into a vector, whatever its readers make of that."""

from __future__ import annotations

import torch
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from etnpu._compat.private.arm import stock
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op, is_tensor, shape_of
from etnpu.exir.graph.stored import Stored


class UnsqueezeScalarPlaceholdersPass(stock.UnsqueezeScalarPlaceholdersPass):
    def call(self, graph_module: GraphModule) -> PassResult:
        """A reader that does not broadcast it gets a view of rank 0."""
        program = self.exported_program
        stored = Stored(graph_module, program)
        for node in graph_module.graph.find_nodes(op="placeholder"):
            if not is_tensor(node) or shape_of(node) or not (name := stored.name(node)):
                continue
            if name in program.graph_signature.non_persistent_buffers:
                program.state_dict[name] = stored.tensor(node)  # Stock would take it for 1.
            for reader in [Op(user) for user in node.users if user.op == "call_function"]:
                if not (reader.is_(Kind.POINTWISE) and reader.rank):
                    view = Builder(reader.node)(torch.ops.aten.reshape.default, node, [])
                    reader.node.replace_input_with(node, view)
        graph_module.recompile()
        return super().call(graph_module)
