"""The edge rewrites that precede Arm's partitioner, which may only tag the graph that it is given."""

from __future__ import annotations

from collections.abc import Iterator

from executorch.exir.graph_module import get_cond_while_submodules
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etnpu.backends.arm._passes.duplicate_dequantize import duplicate_dequantize, users_to_separate
from etnpu.backends.arm._passes.unfuse_activations import needs_unfusing, unfuse_activations
from etnpu.exir.program.program_copy import copy_without_weights


def prepare(program: ExportedProgram) -> ExportedProgram:
    """The program to partition. The one that is passed in stays as it is."""
    nodes = (node for module in _modules(program.graph_module) for node in module.graph.nodes)
    if not any(users_to_separate(node) or needs_unfusing(node) for node in nodes):
        return program
    prepared = copy_without_weights(program)
    for module in _modules(prepared.graph_module):
        if unfuse_activations(module) | duplicate_dequantize(module.graph):
            module.recompile()
    return prepared


def _modules(root: GraphModule) -> Iterator[GraphModule]:
    yield root
    for _, submodule, _ in get_cond_while_submodules(root):
        yield from _modules(submodule)
