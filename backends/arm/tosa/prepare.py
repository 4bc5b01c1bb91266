"""The edge rewrites that precede Arm's partitioner, which may only tag the graph that it is given."""

from __future__ import annotations

from collections.abc import Iterator

from executorch.exir.graph_module import get_cond_while_submodules
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etnpu._compat.private.torch import renaming_outputs
from etnpu.backends.arm._passes.duplicate_dequantize import duplicate_dequantize, users_to_separate
from etnpu.backends.arm._passes.ops import rules_for
from etnpu.backends.arm._passes.unfuse_activations import needs_unfusing, unfuse_activations
from etnpu.backends.arm.utils.target import Target
from etnpu.backends.transforms.rewrite.driver import apply_rules, fixes
from etnpu.backends.transforms.rewrite.rule import Stage
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.stored import lift_constants


def prepare(program: ExportedProgram, target: Target) -> ExportedProgram:
    """The program to partition. The one that is passed in stays as it is."""
    rules = rules_for(target, Stage.EDGE)
    nodes = (node for module in _modules(program.graph_module) for node in module.graph.nodes)
    if not any(users_to_separate(node) or needs_unfusing(node) or any(fixes(Op(node), rules)) for node in nodes):
        return program
    prepared = copy_without_weights(program)
    with renaming_outputs(prepared):
        for module in _modules(prepared.graph_module):
            if apply_rules(module, rules) | unfuse_activations(module) | duplicate_dequantize(module.graph):
                module.recompile()
    return lift_constants(prepared)


def _modules(root: GraphModule) -> Iterator[GraphModule]:
    yield root
    for _, submodule, _ in get_cond_while_submodules(root):
        yield from _modules(submodule)
