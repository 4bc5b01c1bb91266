"""`quantize="auto"`: compiles what the search on the simulation finds, and confirms it on the NPU's desktop runner."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from etnpu._judge.goal import Goal
from etnpu._lower.accuracy import Verdict, confirm, goal_of
from etnpu._lower.compilation import Compiled, compile_programs
from etnpu._lower.job import Job, Programs
from etnpu._lower.prepared import Prepared
from etnpu._lower.quantization import converted, first_plan, workbench
from etnpu._quantize.calibrated import by_plan
from etnpu._quantize.plan import Plan
from etnpu._quantize.search import Found, Search
from etnpu._quantize.workbench import Workbench
from etnpu.exir.backend.faults import Exiles
from etnpu.exir.backend.remembered import remembered


def search(job: Job, programs: Programs) -> Prepared:
    """If no mix is enough, the result is the most accurate one, and its verdict says so."""
    ((name, program),) = programs.items()
    start = dataclasses.replace(first_plan(job), scheme=job.chip.schemes[0])
    bench, goal = workbench(job, name, program, start)[0], goal_of(job)
    trial = functools.partial(_Trial, job, programs, goal, bench)
    chosen: list[_Trial] = []

    def best_plan() -> dict[str, Any]:
        chosen.append(_best(Search(bench, goal, start).finalists(), trial))
        return dataclasses.asdict(chosen[0].plan)

    given = bench.base, bench.samples, goal.samples, start, job.target, job.skips, bench.judged
    fields = best_plan() if job.demand.metric else remembered("plan", given, best_plan)  # A function has no digest.
    best = chosen[0] if chosen else trial(Plan(**fields))
    return dataclasses.replace(best.prepared, compiled=best.compiled, verdict=best.verdict)


def _best(finalists: list[Found], trial: Callable[[Plan], _Trial]) -> _Trial:
    trials = {found: trial(found.plan) for found in finalists}
    best = finalists[0]
    if finalists[1:] and trials[best].cycles < math.inf:
        best = min(finalists, key=lambda each: trials[each].cycles)
    safer = sorted([*(each for each in finalists if each is not best), *best.safer()], key=lambda each: each.cycles)
    for found in (best, *safer):
        if (last := trials.get(found) or trial(found.plan)).verdict.is_met:
            break
    return last


@dataclasses.dataclass
class _Trial:
    job: Job
    programs: Programs
    goal: Goal
    bench: Workbench
    plan: Plan

    @functools.cached_property
    def prepared(self) -> Prepared:
        self.job.announce("Quantizing")
        calibrated = by_plan(self.bench, self.plan, self.goal.samples)
        return converted(self.job, self.programs, dict.fromkeys(self.programs, calibrated))

    @functools.cached_property
    def compiled(self) -> Compiled:
        return compile_programs(self.job, self.prepared.programs, Exiles())

    @functools.cached_property
    def verdict(self) -> Verdict:
        return confirm(self.job, self.goal, self.compiled)

    @functools.cached_property
    def cycles(self) -> float:
        program = self.compiled.edge.exported_program(*self.programs)
        return self.job.chip.estimated_cycles(program) or math.inf
