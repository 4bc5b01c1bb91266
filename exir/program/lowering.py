"""What etnpu adds around the stages of `to_edge_transform_and_lower`, for every backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu.exir.passes.repair import repair

Lower = Callable[..., EdgeProgramManager]
Filter = Callable[[Node], bool]

# Partitioners whose users build the runtime and choose its kernels, so that a missing one is only worth a warning.
BUILDS_OWN_RUNTIME: dict[type[Partitioner], bool] = {}


def by_method(
    programs: ExportedProgram | dict[str, ExportedProgram],
    transform_passes: Any = None,
    partitioner: list[Partitioner] | dict[str, list[Partitioner]] | None = None,
    constant_methods: dict[str, Any] | None = None,
    compile_config: EdgeCompileConfig | None = None,
    generate_etrecord: bool = False,
) -> dict[str, Any]:
    """The arguments of a `to_edge_transform_and_lower` call by name, with programs and partitioners by method."""
    programs = programs if isinstance(programs, dict) else {"forward": programs}
    return {
        "programs": programs,
        "transform_passes": transform_passes,
        "partitioner": partitioner if isinstance(partitioner, dict) else dict.fromkeys(programs, partitioner or []),
        "constant_methods": constant_methods,
        "compile_config": compile_config or EdgeCompileConfig(),
        "generate_etrecord": generate_etrecord,
    }


def with_repair(stock: Lower) -> Lower:
    @functools.wraps(stock)
    def lower(*args: Any, **kwargs: Any) -> EdgeProgramManager:
        call = by_method(*args, **kwargs)
        edge = stock(**call)
        for method, partitioners in call["partitioner"].items():
            if partitioners and method in edge.methods:
                program = edge.exported_program(method)
                kept_whole = {op for p in partitioners for op in p.ops_to_not_decompose(program)[0]}
                strict = not any(isinstance(p, tuple(BUILDS_OWN_RUNTIME)) for p in partitioners)
                repair(program, kept_whole, call["compile_config"], strict=strict)
        return edge

    return lower


def leave_to_repair(_stock_check: Callable[..., None]) -> Callable[..., None]:
    """exir aborts on a kept-whole op that no delegate took. With repair to follow, that is no error."""
    return lambda *args, **kwargs: None


def first_partitioner_decides(stock: Lower) -> Lower:
    """exir decomposes once for each partitioner, so each one undoes what the others keep whole."""

    @functools.wraps(stock)
    def to_edge(partitioner: dict[str, list[Partitioner]], *args: Any, **kwargs: Any) -> EdgeProgramManager:
        chains = {method: [_Chain(ps)] if len(ps) > 1 else ps for method, ps in partitioner.items()}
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
