"""Runs compiled code: on ExecuTorch's runtime with the HTP emulator, or for Arm on the TOSA reference model."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, TypeAlias

import executorch.kernels.quantized  # noqa: F401  (registers the CPU Q/DQ kernels)
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchProgramManager
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from etnpu._backends import backend_running
from etnpu._verify.graphs import delegates, user_outputs
from etnpu._verify.simulation import simulate
from etnpu.exir.backend.backend import Backend
from etnpu.exir.program.out_variants import without_out_variants
from etnpu.exir.program.runtime import LoadedPte

Lowered: TypeAlias = EdgeProgramManager | ExecutorchProgramManager


def _backends(program: ExportedProgram) -> list[Backend]:
    return list(filter(None, map(backend_running, sorted({each.backend_id for each in delegates(program)}))))


def runner_name(program: ExportedProgram) -> str:
    return " and ".join(dict.fromkeys(backend.runner for backend in _backends(program))) or "ExecuTorch's CPU runtime"


def run_lowered(lowered: Lowered, method: str, inputs: Sequence[Any]) -> list[Any]:
    """The user outputs of one method."""
    program = lowered.exported_program(method)
    for backend in _backends(program):
        backend.load_runner()
    if not all(backend.runs_in_pte for backend in _backends(program)):
        return simulate(without_out_variants(program), inputs, run_delegate=_run_delegate)
    if isinstance(lowered, EdgeProgramManager):
        lowered = _serialized(lowered)
    return user_outputs(program, LoadedPte(lowered.buffer).run(program, inputs, method))


def run_part(part: ExportedProgram, inputs: Sequence[Any], inside: LoweredBackendModule | None) -> list[Any]:
    """Compiles and runs a part of the delegate `inside` as that was, or without one, a part of a whole program."""
    if inside is None:
        unchecked = EdgeCompileConfig(_check_ir_validity=False)
        return run_lowered(EdgeProgramManager(part, compile_config=unchecked), "forward", inputs)
    if backend := backend_running(inside.backend_id):
        return backend.run_part(inside, part, inputs)
    return _run_delegate(to_backend(inside.backend_id, part, inside.compile_specs), inputs)


def _serialized(edge: EdgeProgramManager) -> ExecutorchProgramManager:
    """`to_executorch` edits the program that it is given, and cannot take it again if that dropped outputs."""
    for program in map(edge.exported_program, edge.methods):
        if len(program.graph.output_node().args[0]) != len(program.graph_signature.output_specs):
            raise ValueError("to_executorch() has used up this edge program. Pass what it returned to etnpu.verify.")
    return copy.deepcopy(edge).to_executorch()


def _run_delegate(delegate: LoweredBackendModule, inputs: Sequence[Any]) -> list[Any]:
    if backend := backend_running(delegate.backend_id):
        return backend.run_delegate(delegate, inputs)
    return LoadedPte(delegate.buffer()).run(delegate.original_module, inputs)
