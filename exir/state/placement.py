"""Where state is while a program is partitioned."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram

from etnpu._compat.private.exir import programs_of, set_programs
from etnpu.exir.backend.lowering import Lower
from etnpu.exir.state.buffers import state
from etnpu.exir.state.row_writes import with_row_writes

_FOR_AN_NPU = "etnpu_for_an_npu"


def keeping_state(to_backend: Lower, methods: Collection[str]) -> Lower:
    """Extends one call of `EdgeProgramManager.to_backend`, in which `methods` go to an NPU."""

    def partition(edge: EdgeProgramManager, partitioner: Any) -> EdgeProgramManager:
        edge = copy.copy(edge)
        set_programs(edge, {m: with_row_writes(p) if m in methods else p for m, p in programs_of(edge).items()})
        lowered = to_backend(edge, partitioner)
        for method in methods:
            lowered.exported_program(method).graph_module.meta[_FOR_AN_NPU] = True
        return lowered

    return partition


def keep_out_of_delegates(tagged: ExportedProgram) -> None:
    """QNN's runtime leaves a delegate's own buffers uninitialized, apart for each method, and common to all loads."""
    tagged.graph_module.meta[_FOR_AN_NPU] = True
    for buffer in state(tagged):
        buffer.node.meta.pop("delegation_tag", None)


def is_for_an_npu(program: ExportedProgram) -> bool:
    return _FOR_AN_NPU in program.graph_module.meta
