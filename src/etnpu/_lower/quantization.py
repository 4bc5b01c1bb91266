"""Quantizes the job's methods by a scheme or by a plan."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from etnpu._lower.float_range import fit_method
from etnpu._lower.job import Job, Programs
from etnpu._lower.prepared import Prepared
from etnpu._lower.shared_state import in_turn, share_state
from etnpu._lower.unseen import padded_copies
from etnpu._quantize.calibrated import Calibrated, by_defaults, by_plan
from etnpu._quantize.graph import plain_graph
from etnpu._quantize.held_out import split
from etnpu._quantize.plan import Plan
from etnpu._quantize.shared_ranges import share_ranges
from etnpu._quantize.workbench import WIDE, Workbench
from etnpu._reexport import export_like
from etnpu._runner import FromState, Inputs, Picked, as_inputs
from etnpu._simulation import State
from etnpu.backends.transforms.precision.formats import FLOAT, format_of
from etnpu.exir.speed.scope import sped_up
from etnpu.exir.speed.speedups import SPEEDUPS


def quantize(job: Job, programs: Programs) -> Prepared:
    start = first_plan(job)
    benches = {name: workbench(job, name, program, start, states) for name, program, states in in_turn(job, programs)}
    four_bit = dict[bytes, Tensor]()
    for bench, _ in benches.values():
        bench.four_bit = four_bit  # Methods can share only weights that are rounded alike.
    if job.plan is None:
        calibrated = by_defaults(benches, start, job.settings.cache_bits)
    else:
        calibrated = {name: by_plan(bench, start, unseen) for name, (bench, unseen) in benches.items()}
    if len(calibrated) > 1:
        share_ranges(each.observed for each in calibrated.values())
    return converted(job, programs, calibrated)


def first_plan(job: Job) -> Plan:
    """What the options say, before the model has been looked at."""
    settings, demand = job.settings, job.demand
    plan = job.plan or Plan(str(settings.scheme), keep_float=tuple(settings.keep_float), held_out=job.held_out)
    targets: dict[str, Any] = {k: float(v) if v is not None else v for k, v in vars(demand).items() if k != "metric"}
    plan = dataclasses.replace(plan, **targets)
    return plan if settings.block_size is None else dataclasses.replace(plan, block_size=settings.block_size)


@sped_up(SPEEDUPS)
def workbench(
    job: Job, name: str, program: ExportedProgram, start: Plan, states: Sequence[State] = ()
) -> tuple[Workbench, Sequence[Inputs]]:
    """Also the samples that its calibration does not see. The ops that stay in float may need rescaling.

    `states` are further ones that the methods before it can leave, and each gets a sample.
    """
    method = job.methods[name]
    seen, held_out = split(as_inputs(program, method.calibration), start.held_out)
    further = [*padded_copies(program, seen), *map(FromState, itertools.cycle(seen), states)]
    seen = _joined(seen, further)
    is_mixed = job.settings.scheme not in job.chip.schemes or start.keep_float or _has_float_ops(program)
    needs_fit = is_mixed and job.chip.float_type == "fp16"
    fit = fit_method(job, name, program, method.calibration, pins=False) if needs_fit else None
    module = fit.module if fit else plain_graph(program)
    bench = Workbench(
        module,
        job.chip,
        seen,
        job.announce,
        keep_float=start.keep_float,
        keep_16bit=job.settings.keep_16bit,
        judged=method.judged,
    )
    return bench, as_inputs(program, method.evaluation) or held_out


@sped_up(SPEEDUPS)
def converted(job: Job, programs: Programs, calibrated: Mapping[str, Calibrated]) -> Prepared:
    modules = {name: each.convert() for name, each in calibrated.items()}
    share_state(modules, programs)
    exported = {
        name: export_like(modules[name], programs[name], method.example or method.calibration[0])
        for name, method in job.methods.items()
    }
    analyses = tuple(dataclasses.replace(each.analysis, method=name) for name, each in calibrated.items())
    plan, *others = (each.plan for each in calibrated.values())
    if job.settings.scheme in job.chip.schemes:
        return Prepared(exported, str(job.settings.scheme), modules, None if others else plan, analyses)
    mix = " and ".join(dict.fromkeys([plan.scheme, *sorted(plan.ops.values())]))
    return Prepared(exported, mix, modules, plan, analyses)


def _has_float_ops(program: ExportedProgram) -> bool:
    return any(format_of(node, WIDE).scheme == FLOAT for node in program.graph.nodes)


def _joined(first: Sequence[Inputs], second: Sequence[Inputs]) -> Sequence[Inputs]:
    """Samples that are in a file stay there."""
    places = range(len(first) + len(second))
    return Picked(places, places, lambda at: first[at] if at < len(first) else second[at - len(first)])
