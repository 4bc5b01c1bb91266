"""Quantizes the job's methods by a scheme or by a plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.export import ExportedProgram

from etnpu._lower.float_range import fit_method
from etnpu._lower.job import Job, Programs
from etnpu._lower.prepared import Prepared, export_like
from etnpu._lower.shared_state import in_turn, share_state
from etnpu._quantize.calibrated import Calibrated, by_defaults, by_plan
from etnpu._quantize.graph import plain_graph
from etnpu._quantize.held_out import split
from etnpu._quantize.plan import Plan
from etnpu._quantize.shared_ranges import share_ranges
from etnpu._quantize.workbench import Workbench
from etnpu._runner import Inputs, as_inputs
from etnpu._verify.check import QUANTIZED_TOLERANCE

_CREST = 3  # How many times the usual error the largest may be, each as a share of the signal.


def quantize(job: Job, programs: Programs) -> Prepared:
    given = job.settings.plan
    start = first_plan(job) if given is None else given if isinstance(given, Plan) else Plan.load(given)
    calibrated, four_bit = {}, dict[bytes, Tensor]()
    for name, program in in_turn(job, programs):
        bench, unseen = workbench(job, name, program, start)
        bench.four_bit = four_bit  # Methods can share only weights that are rounded alike.
        calibrated[name] = (by_defaults if given is None else by_plan)(bench, start, unseen)
    if len(calibrated) > 1:
        share_ranges(each.observed for each in calibrated.values())
    return converted(job, programs, calibrated)


def first_plan(job: Job) -> Plan:
    """What the options say, before the model has been looked at."""
    settings = job.settings
    plan = Plan(str(settings.scheme), keep_float=tuple(settings.keep_float))
    return plan if settings.block_size is None else dataclasses.replace(plan, block_size=settings.block_size)


def workbench(job: Job, name: str, program: ExportedProgram, start: Plan) -> tuple[Workbench, Sequence[Inputs]]:
    """Also the samples that its calibration does not see. The ops that stay in float may need rescaling."""
    method = job.methods[name]
    seen, held_out = split(as_inputs(program, method.calibration), start.held_out)
    fit = fit_method(job, program, method.calibration, pins=False) if job.chip.float_type == "fp16" else None
    module = fit.module if fit else plain_graph(program)
    bench = Workbench(
        module, job.chip, seen, job.announce, keep_float=start.keep_float, keep_16bit=job.settings.keep_16bit
    )
    return bench, as_inputs(program, method.evaluation) or held_out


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
    noise = 0 if analyses[0].sqnr is None else 10 ** (-analyses[0].sqnr / 20)
    mix = " and ".join(dict.fromkeys([plan.scheme, *sorted(plan.ops.values())]))
    return Prepared(exported, mix, modules, plan, analyses, tolerance=max(QUANTIZED_TOLERANCE, _CREST * noise))
