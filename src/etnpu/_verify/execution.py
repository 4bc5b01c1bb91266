"""Runs compiled code: on ExecuTorch's runtime with the HTP emulator, or for Arm on the TOSA reference model."""

from __future__ import annotations

import contextlib
import copy
import importlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import executorch.kernels.quantized  # noqa: F401  (registers the CPU Q/DQ kernels)
import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchProgramManager
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.runtime import Runtime
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._arm import require_arm
from etnpu._inputs import user_inputs
from etnpu._verify.graphs import delegates, user_outputs
from etnpu._verify.simulation import simulate
from etnpu.backends.qualcomm.sdk import ensure_sdk
from etnpu.exir.program.out_variants import without_out_variants

Lowered: TypeAlias = EdgeProgramManager | ExecutorchProgramManager
_ARM_BACKENDS = {"TOSABackend", "EthosUBackend", "VgfBackend"}


def _backends(program: ExportedProgram) -> set[str]:
    return {delegate.backend_id for delegate in delegates(program)}


def runner_name(program: ExportedProgram) -> str:
    if _backends(program) & _ARM_BACKENDS:
        return "the TOSA reference model"
    return "the HTP emulator" if "QnnBackend" in _backends(program) else "ExecuTorch's CPU runtime"


def run_lowered(lowered: Lowered, method: str, inputs: Sequence[Any]) -> list[Any]:
    """The user outputs of one method."""
    program = lowered.exported_program(method)
    if _backends(program) & _ARM_BACKENDS:
        return simulate(without_out_variants(program), inputs, run_delegate=_run_arm_delegate)
    if isinstance(lowered, EdgeProgramManager):
        lowered = _serialized(lowered)
    if "QnnBackend" in _backends(program):
        ensure_sdk()
    return user_outputs(program, _run_pte(lowered.buffer, method, inputs, user_inputs(program)))


def run_part(part: ExportedProgram, inputs: Sequence[Any], inside: LoweredBackendModule | None) -> list[Any]:
    """Compiles and runs a part of the delegate `inside` as that was, or without one, a part of a whole program."""
    if inside is None:
        unchecked = EdgeCompileConfig(_check_ir_validity=False)
        return run_lowered(EdgeProgramManager(part, compile_config=unchecked), "forward", inputs)
    if inside.backend_id in _ARM_BACKENDS:
        return _reference_model().run_as(inside, part, inputs)
    with _compiler_session(inside):
        compiled = to_backend(inside.backend_id, part, inside.compile_specs)
    slots = user_inputs(part)
    if inside.backend_id != "QnnBackend":
        return _run_pte(compiled.buffer(), "forward", inputs, slots)
    # QNN takes all memory as contiguous, whatever dim order the graph gives a tensor.
    relabelled = [_labelled_as(value, slot.meta["val"]) for value, slot in zip(inputs, slots, strict=True)]
    return [
        y.permute(y.dim_order()).reshape(y.shape) for y in _run_pte(compiled.buffer(), "forward", relabelled, slots)
    ]


def _labelled_as(value: torch.Tensor, slot: torch.Tensor) -> torch.Tensor:
    """The memory of a contiguous copy, under the strides of `slot`'s dim order."""
    return value.contiguous().as_strided(value.shape, _lay_out(value, slot).stride())


def _serialized(edge: EdgeProgramManager) -> ExecutorchProgramManager:
    """`to_executorch` edits the program that it is given, and cannot take it again if that dropped outputs."""
    for program in map(edge.exported_program, edge.methods):
        if len(program.graph.output_node().args[0]) != len(program.graph_signature.output_specs):
            raise ValueError("to_executorch() has used up this edge program. Pass what it returned to etnpu.verify.")
    return copy.deepcopy(edge).to_executorch()


def _compiler_session(delegate: LoweredBackendModule) -> contextlib.AbstractContextManager[None]:
    if delegate.backend_id != "QnnBackend":
        return contextlib.nullcontext()
    from etnpu.backends.qualcomm.emulator import compiler_session

    return compiler_session(delegate.compile_specs)


def _reference_model() -> Any:
    require_arm("tosa_reference_model")
    return importlib.import_module("etnpu.backends.arm.tosa.reference_model")


def _run_arm_delegate(delegate: LoweredBackendModule, inputs: Sequence[Any]) -> list[Any]:
    if delegate.backend_id in _ARM_BACKENDS:
        return _reference_model().run_delegate(delegate, inputs)
    return _run_pte(delegate.buffer(), "forward", inputs, user_inputs(delegate.original_module))


def _run_pte(pte: bytes, method: str, inputs: Sequence[Any], slots: Sequence[Node]) -> list[Any]:
    laid_out = [_lay_out(value, slot.meta.get("val")) for value, slot in zip(inputs, slots, strict=True)]
    try:
        program = Runtime.get().load_program(pte)
        return list(program.load_method(method).execute(laid_out))
    except RuntimeError as error:
        raise RuntimeError(f"ExecuTorch's runtime could not run the program on this machine: {error}") from error


def _lay_out(value: Any, slot: Any) -> Any:
    """A copy in the memory order that was exported, since the runtime takes no other and may write to it."""
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_permuted(value.shape, slot.dim_order(), dtype=slot.dtype).copy_(value)
