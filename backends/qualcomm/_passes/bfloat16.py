"""Under `install(bfloat16_as_float16=True)`, gives HTP a type that it has in place of bfloat16."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.qualcomm.utils.target import Target
from etnpu.backends.transforms.precision.retype import retype, widen_for_quantizer


class Bfloat16AsFloat16(PassBase):
    def __init__(self, target: Target, edge_program: ExportedProgram | None = None) -> None:
        self.target, self.edge_program = target, edge_program

    def call(self, graph_module: GraphModule) -> PassResult:
        is_on = self.target.options.bfloat16_as_float16
        return PassResult(
            graph_module, is_on and retype(graph_module, torch.bfloat16, torch.float16, self.edge_program)
        )


class WidenHalves(Bfloat16AsFloat16):
    """Before a quantizer, which takes only fp32. Converting frees the copy."""

    def call(self, graph_module: GraphModule) -> PassResult:
        return PassResult(graph_module, widen_for_quantizer(graph_module, self.target.options))
