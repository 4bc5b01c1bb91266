"""Writes the ops that QNN lacks, cannot quantize or gets wrong with ops that it has.

This runs on the ATen graph before annotation, so that the parts are quantized.
"""

from __future__ import annotations

from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule

from etnpu.backends.qualcomm._passes.missing_ops import pointwise, reductions, spatial
from etnpu.backends.transforms.rewrite.rules import apply_rules

_STAGES = (pointwise.OUT_OF_PLACE | reductions.OF_SCALARS, pointwise.RULES | reductions.RULES | spatial.RULES)


class DecomposeMissingOps(ExportPass):
    def call(self, graph_module: GraphModule) -> PassResult:
        return PassResult(graph_module, apply_rules(graph_module, *_STAGES))
