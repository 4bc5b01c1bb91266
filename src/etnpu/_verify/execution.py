"""Runs compiled code: on ExecuTorch's runtime with the HTP emulator, or for Arm on the TOSA reference model."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import executorch.kernels.quantized  # noqa: F401  (registers the CPU Q/DQ kernels)
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchProgramManager
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from etnpu._backends import backend_running
from etnpu._device import Device
from etnpu._draws import is_random
from etnpu._errors import InputError
from etnpu._graphs import delegates, user_outputs
from etnpu._simulation import State, simulate
from etnpu.exir.backend.apart import apart
from etnpu.exir.backend.backend import Backend
from etnpu.exir.backend.runtime import RunError, Site, current_site, running_on
from etnpu.exir.graph.copies import copy_of_edge
from etnpu.exir.graph.out_variants import without_out_variants
from etnpu.exir.state.buffers import is_stateful

Lowered: TypeAlias = EdgeProgramManager | ExecutorchProgramManager
Run: TypeAlias = Callable[[str, Sequence[Any]], Sequence[Any]]  # by method and inputs
Through: TypeAlias = Callable[[Run], Run]


def backends_of(program: ExportedProgram) -> list[Backend]:
    return list(filter(None, map(backend_running, sorted({each.backend_id for each in delegates(program)}))))


def runner_name(programs: Iterable[ExportedProgram]) -> str:
    runners = dict.fromkeys(backend.runner for program in programs for backend in backends_of(program))
    return current_site().name or " and ".join(runners) or "ExecuTorch's CPU runtime"


@contextlib.contextmanager
def checking_on(device: Device | None, backend: Backend, chip: str) -> Iterator[Site]:
    if device is None:
        yield current_site()
        return
    if not isinstance(device, Device):
        raise InputError(f"`device` must be an etnpu.Device, not {device!r}.")
    sdk = None if device.sdk is None else Path(device.sdk)
    with backend.device(device.serial, Path(device.build_folder), sdk, chip) as site, running_on(site):
        yield site


def run_lowered(
    lowered: Lowered,
    calls: Sequence[tuple[str, Sequence[Any]]],
    draws: list[float] | None = None,
    through: Through | None = None,
) -> list[list[Any]]:
    """The user outputs of each call, by method and inputs, on one load. Raises Crash where that ends its process.

    The runtime's random ops take no seed, so with those, PyTorch runs the ops between the delegates and fills `draws`.
    `through` is given the function that runs a method, and returns the one to call in its place.
    """
    programs = {method: lowered.exported_program(method) for method, _ in calls}
    backends = [backend for program in programs.values() for backend in backends_of(program)]
    for backend in backends:
        backend.load_runner()

    plain = {method: without_out_variants(program) for method, program in programs.items()}
    has_random_ops = any(is_random(node) for program in plain.values() for node in program.graph.nodes)
    sums: list[float] = []
    site, forms = current_site(), {(method, *(getattr(x, "shape", None) for x in inputs)) for method, inputs in calls}
    keeps_state = site.runs_a_mix or len(forms) == 1 or not any(map(is_stateful, programs.values()))

    def between_delegates_in_pytorch() -> Run:
        state: State = {}
        return lambda method, x: simulate(plain[method], x, run_delegate=_run_delegate, state=state, draws=sums)

    def on_the_runtime() -> Run:
        loaded = site.load(
            (_serialized(lowered) if isinstance(lowered, EdgeProgramManager) else lowered).buffer, list(lowered.methods)
        )
        return lambda method, x: user_outputs(programs[method], loaded.run(programs[method], x, method))

    def run() -> list[list[Any]]:
        in_pte = keeps_state and not has_random_ops and all(each.runs_in_pte for each in backends)
        direct = on_the_runtime() if in_pte else between_delegates_in_pytorch()
        return [list(each) for each in itertools.starmap(through(direct) if through else direct, calls)]

    forks = not site.name and all(each.runs_in_a_fork() for each in backends)
    try:
        outputs, sums = apart(lambda: (run(), sums)) if forks else (run(), sums)
    except RunError as error:
        if reason := _why_not_loadable(programs.values()):
            raise RunError(reason) from error
        raise
    if draws is not None:
        draws += sums
    return outputs


def _why_not_loadable(programs: Iterable[ExportedProgram]) -> str | None:
    for delegate in (each for program in programs for each in delegates(program)):
        if (backend := backend_running(delegate.backend_id)) and (reason := backend.why_not_loadable(delegate)):
            return reason
    return None


def run_part(part: ExportedProgram, inputs: Sequence[Any], inside: LoweredBackendModule | None) -> list[Any]:
    """Compiles and runs a part of the delegate `inside` as that was, or without one, a part of a whole program."""
    if inside is None:
        unchecked = EdgeCompileConfig(_check_ir_validity=False)
        return run_lowered(EdgeProgramManager(part, compile_config=unchecked), [("forward", inputs)])[0]
    if backend := backend_running(inside.backend_id):
        backend.load_runner()
        run = functools.partial(backend.run_part, inside, part, inputs)
        return apart(run) if backend.runs_in_a_fork() and not current_site().name else run()
    return apart(lambda: _run_delegate(to_backend(inside.backend_id, part, inside.compile_specs), inputs))


def _serialized(edge: EdgeProgramManager) -> ExecutorchProgramManager:
    """`to_executorch` edits the program that it is given, and cannot take it again if that dropped outputs."""
    for program in map(edge.exported_program, edge.methods):
        if len(program.graph.output_node().args[0]) != len(program.graph_signature.output_specs):
            raise ValueError("to_executorch() has used up this edge program. Pass what it returned to etnpu.verify.")
    return copy_of_edge(edge).to_executorch()


def _run_delegate(delegate: LoweredBackendModule, inputs: Sequence[Any]) -> list[Any]:
    if backend := backend_running(delegate.backend_id):
        return backend.run_delegate(delegate, inputs)
    return current_site().load(delegate.buffer()).run(delegate.original_module, inputs)
