"""Partitions, compiles and serializes the prepared programs, with the vendor's compiler in a child process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import executorch.kernels.quantized  # noqa: F401  (registers the CPU Q/DQ kernels)
from executorch import exir
from executorch.exir.backend.backend_details import PreprocessResult

from etnpu._compat.executorch_1_6.compilers import around_compiler
from etnpu._compat.seam import applied
from etnpu._lower.job import Job, Programs
from etnpu._verify.precision import is_quantized
from etnpu.exir import options
from etnpu.exir.backend.apart import Crash, apart
from etnpu.exir.graph.copies import copy_of_edge


@dataclass(frozen=True)
class Compiled:
    edge: exir.EdgeProgramManager
    crash: Crash | None  # If the compiler crashed, the delegates have their graphs but no code.

    @functools.cached_property
    def serialized(self) -> exir.ExecutorchProgramManager:
        return copy_of_edge(self.edge).to_executorch()


def compile_programs(
    job: Job, programs: Programs, left_on_cpu: Mapping[str, set[str]], *, share_weights: bool = False
) -> Compiled:
    """`left_on_cpu` are node ids, by method, beside those that the caller skips."""
    job.announce(f"Compiling for {job.chip.name}{', with shared weights' * share_weights}")
    partitioners = {
        name: job.chip.partitioner(
            quantized=is_quantized(program),
            skipped_nodes=job.skips.node_ids | left_on_cpu.get(name, set()),
            skipped_ops=job.skips.ops,
            share_weights=share_weights,
        )
        for name, program in programs.items()
    }
    crashes: list[Crash] = []
    backend_id = next(iter(partitioners.values())).delegation_spec.backend_id
    seam = around_compiler(backend_id, functools.partial(_outliving_crashes, crashes))
    with applied([seam]), options.changed(outlives_crashes=True):
        edge = exir.to_edge_transform_and_lower(
            dict(programs),
            partitioner={name: [each] for name, each in partitioners.items()},
            compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
        )
    return Compiled(edge, next(iter(crashes), None))


def _outliving_crashes(crashes: list[Crash], compile_partitions: Callable[..., Any]) -> Callable[..., Any]:
    def compile_apart(*arguments: Any) -> dict[str, list[PreprocessResult]]:
        try:
            return apart(lambda: compile_partitions(*arguments))
        except Crash as crash:
            crashes.append(crash)
            partitions, _specs = arguments[-2:]
            return {method: [PreprocessResult(b"") for _ in programs] for method, programs in partitions.items()}

    return compile_apart
