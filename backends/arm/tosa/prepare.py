"""The edge rewrites that precede Arm's partitioner, which may only tag the graph that it is given."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import TypeAlias

from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.graph_module import get_cond_while_submodules
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etnpu.backends.arm._passes.duplicate_dequantize import duplicate_dequantize, users_to_separate
from etnpu.backends.arm._passes.unfuse_activations import needs_unfusing, unfuse_activations

Partitioners: TypeAlias = Partitioner | dict[str, Partitioner]
ToBackend = Callable[[EdgeProgramManager, Partitioners], EdgeProgramManager]


def prepare(program: ExportedProgram) -> ExportedProgram:
    """The program to partition. The one that is passed in stays as it is."""
    nodes = (node for module in _modules(program.graph_module) for node in module.graph.nodes)
    if not any(users_to_separate(node) or needs_unfusing(node) for node in nodes):
        return program
    prepared = copy.copy(program)
    prepared._graph_module = copy.deepcopy(program.graph_module)
    for module in _modules(prepared.graph_module):
        if unfuse_activations(module) | duplicate_dequantize(module.graph):
            module.recompile()
    return prepared


def _modules(root: GraphModule) -> Iterator[GraphModule]:
    yield root
    for _, submodule, _ in get_cond_while_submodules(root):
        yield from _modules(submodule)


def preparing_first(stock_to_backend: ToBackend) -> ToBackend:
    """No official hook runs between decomposition, which shares DQs, and the partitioner."""

    def to_backend(self: EdgeProgramManager, partitioner: Partitioners) -> EdgeProgramManager:
        chosen = partitioner if isinstance(partitioner, dict) else dict.fromkeys(self._edge_programs, partitioner)
        methods = [name for name in self._edge_programs if isinstance(chosen.get(name), TOSAPartitioner)]
        if methods:
            self = copy.copy(self)
            self._edge_programs = self._edge_programs | {name: prepare(self._edge_programs[name]) for name in methods}
        return stock_to_backend(self, partitioner)

    return to_backend
