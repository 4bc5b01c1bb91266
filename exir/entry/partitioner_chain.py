"""Decomposes a program once for all the partitioners of a method."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu.exir.backend.backend import BackendOf
from etnpu.exir.backend.lowering import Lower

Filter = Callable[[Node], bool]


def first_decides(backend_of: BackendOf, stock: Lower) -> Lower:
    """exir decomposes once for each partitioner, so each one undoes what the others keep whole."""

    @functools.wraps(stock)
    def to_edge(partitioner: dict[str, list[Partitioner]], *args: Any, **kwargs: Any) -> EdgeProgramManager:
        chains = {m: [_Chain(ps)] if len(ps) > 1 and any(map(backend_of, ps)) else ps for m, ps in partitioner.items()}
        return stock(chains, *args, **kwargs)

    return to_edge


class _Chain(Partitioner):
    """Speaks for several partitioners during decomposition.

    An op is kept whole if the first one lists it, and either that one or a later one wants the node.
    What only a later one lists is decomposed, since the first may well take the pieces.
    """

    def __init__(self, partitioners: Sequence[Partitioner]) -> None:
        self._partitioners = partitioners

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        for partitioner in self._partitioners:
            exported_program = partitioner.transform_for_pre_decomposition(exported_program)
        return exported_program

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Filter | None]:
        wishes = [partitioner.ops_to_not_decompose(ep) for partitioner in self._partitioners]
        ops, first_filter = wishes[0]
        if first_filter is None:
            return ops, None
        wanted = [(set(listed), keep) for listed, keep in wishes]
        return ops, lambda node: any(node.target in listed and (keep is None or keep(node)) for listed, keep in wanted)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        raise NotImplementedError("the partitioners of a chain partition in turn")
