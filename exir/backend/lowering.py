"""One call of `to_edge_transform_and_lower`, in the form in which backends read and change it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

Lower = Callable[..., EdgeProgramManager]


@dataclass(frozen=True)
class Lowering:
    """The arguments by exir's names, with programs and partitioners by method."""

    programs: dict[str, ExportedProgram]
    transform_passes: Any
    partitioner: dict[str, list[Partitioner]]
    constant_methods: dict[str, Any] | None
    compile_config: EdgeCompileConfig | None
    generate_etrecord: bool

    @classmethod
    def of(
        cls,
        programs: ExportedProgram | dict[str, ExportedProgram],
        transform_passes: Any = None,
        partitioner: list[Partitioner] | dict[str, list[Partitioner]] | None = None,
        constant_methods: dict[str, Any] | None = None,
        compile_config: EdgeCompileConfig | None = None,
        generate_etrecord: bool = False,
    ) -> Lowering:
        programs = programs if isinstance(programs, dict) else {"forward": programs}
        chosen = partitioner if isinstance(partitioner, dict) else dict.fromkeys(programs, partitioner or [])
        return cls(programs, transform_passes, chosen, constant_methods, compile_config, generate_etrecord)

    def passes_of(self, method: str) -> Any:
        """A sequence of passes, or a pass manager."""
        passes = self.transform_passes
        return (passes.get(method) if isinstance(passes, dict) else passes) or []
