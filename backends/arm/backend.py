"""Arm's side of the `Backend` protocol."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from executorch.exir import EdgeProgramManager
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etnpu._compat.private.exir import programs_of, set_programs
from etnpu.backends.arm import chip
from etnpu.backends.arm._passes.aten_pipeline import rewritten_program
from etnpu.backends.arm.tosa.compile_failures import naming_refusals
from etnpu.backends.arm.tosa.prepare import prepare
from etnpu.backends.arm.utils.target import Target
from etnpu.backends.transforms.cpu.mend import mend_cpu_ops
from etnpu.backends.transforms.folding.fold_methods import with_folded_weights
from etnpu.exir.backend.backend import Backend, Chip, Memory
from etnpu.exir.backend.estimate import Estimate, kept_estimate
from etnpu.exir.backend.lowering import Lower, Lowering
from etnpu.exir.backend.refusals import with_retries
from etnpu.exir.speed.speedups import SPEEDUPS

_REFERENCE_MODEL = "etnpu.backends.arm.tosa.reference_model"  # Lowering works without the package that it needs.


class ArmBackend(Backend):
    speedups = SPEEDUPS
    builds_own_runtime = True
    computes_in_fp16 = False
    runner = "the TOSA reference model"
    runs_in_pte = False

    @contextlib.contextmanager
    def lowering(self, call: Lowering, methods: Mapping[str, Any]) -> Iterator[Lowering]:
        call = with_folded_weights(call, methods, Target().options)
        copies = {
            method: rewritten_program(call.programs[method], Target(each.tosa_spec)) for method, each in methods.items()
        }
        yield dataclasses.replace(call, programs={**call.programs, **copies})

    def partitioning(self, to_backend: Lower, methods: Mapping[str, Any]) -> Lower:
        """No official hook runs between decomposition, which shares DQs, and the partitioner."""

        def prepared_first(edge: EdgeProgramManager, partitioner: Any) -> EdgeProgramManager:
            prepared = {m: prepare(edge.exported_program(m), Target(each.tosa_spec)) for m, each in methods.items()}
            edge = copy.copy(edge)
            set_programs(edge, programs_of(edge) | prepared)
            return with_retries(naming_refusals(to_backend, methods))(edge, partitioner)

        return prepared_first

    def own_ops(self) -> list[Any]:
        return []

    def finish(self, program: ExportedProgram) -> None:
        mend_cpu_ops(program, Target().options)

    def fuse_floats(self, module: GraphModule) -> None:
        """Its floats keep their type."""

    def chip_names(self) -> list[str]:
        return chip.chip_names()

    def chip(self, name: str, memory: Memory | None = None) -> Chip:
        return chip.ArmChip(name, memory)

    def estimate(self, delegate: LoweredBackendModule) -> Estimate | None:
        return kept_estimate(delegate)

    def load_runner(self) -> None:
        importlib.import_module(_REFERENCE_MODEL)

    def encoding(self, node: Node, reader: Node | None = None) -> None:
        """Its graphs keep their Q and DQ nodes."""

    def keep_codes(self, node: Node) -> None:
        """Its delegates take and return codes already."""

    def run_delegate(self, delegate: LoweredBackendModule, inputs: Sequence[Any]) -> list[Any]:
        return importlib.import_module(_REFERENCE_MODEL).run_delegate(delegate, inputs)

    def run_part(self, delegate: LoweredBackendModule, part: ExportedProgram, inputs: Sequence[Any]) -> list[Any]:
        return importlib.import_module(_REFERENCE_MODEL).run_as(delegate, part, inputs)


BACKEND = ArmBackend()
