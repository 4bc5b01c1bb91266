"""Partitions, compiles and serializes the prepared programs."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import executorch.kernels.quantized  # noqa: F401  (registers the CPU Q/DQ kernels)
from executorch import exir
from executorch.exir.backend.partitioner import Partitioner

from etnpu._errors import InputError
from etnpu._lower.job import Job, Programs
from etnpu._mapping import return_freed_memory
from etnpu._verify.precision import is_quantized
from etnpu.exir.backend.faults import Exiles
from etnpu.exir.graph.copies import copy_of_edge


@dataclass(frozen=True)
class Compiled:
    edge: exir.EdgeProgramManager
    exiles: Exiles

    @functools.cached_property
    def serialized(self) -> exir.ExecutorchProgramManager:
        return copy_of_edge(self.edge).to_executorch()


def compile_programs(job: Job, programs: Programs, exiles: Exiles, *, share_weights: bool = False) -> Compiled:
    """`exiles` gains the ops on which the compiler fails."""
    job.announce(f"Compiling for {job.chip.name}{', with shared weights' * share_weights}")
    return_freed_memory()
    skips = {"skipped_nodes": job.skips.node_ids, "skipped_ops": job.skips.ops}
    partitioners = {
        name: [
            job.chip.partitioner(quantized=is_quantized(program), share_weights=share_weights, **skips),
            *_for_the_cpu(job),
        ]
        for name, program in programs.items()
    }
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    constants = dict(job.settings.constant_methods or {})
    if taken := constants.keys() & programs.keys():
        raise InputError(f"`constant_methods` has '{min(taken)}', which is also a method of the model.")
    with exiles.in_force():
        edge = exir.to_edge_transform_and_lower(
            dict(programs), None, partitioners, constants or None, config, generate_etrecord=job.settings.etrecord
        )
    return Compiled(edge, exiles)


def _for_the_cpu(job: Job) -> list[Partitioner]:
    if job.settings.cpu_backend == "portable":
        return []
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return [XnnpackPartitioner()]
