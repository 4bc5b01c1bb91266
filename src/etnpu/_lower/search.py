"""`quantize="auto"`: compiles what the search on the simulation finds, and confirms it on the NPU's desktop runner."""

from __future__ import annotations

import dataclasses
import functools
import math

from etnpu._judge.goal import Goal
from etnpu._lower.accuracy import confirm, goal_of
from etnpu._lower.compilation import Compiled, compile_programs
from etnpu._lower.job import Job, Programs
from etnpu._lower.prepared import Prepared
from etnpu._lower.quantization import converted, first_plan, workbench
from etnpu._quantize.calibrated import by_plan
from etnpu._quantize.search import Found, Search
from etnpu.exir.backend.faults import Exiles


def search(job: Job, programs: Programs) -> Prepared:
    """If no mix is enough, the result is the most accurate one, and its verdict says so."""
    ((name, program),) = programs.items()
    start = dataclasses.replace(first_plan(job), scheme=job.chip.schemes[0])
    bench, goal = workbench(job, name, program, start)[0], goal_of(job)
    trials = [_Trial(job, programs, goal, found) for found in Search(bench, goal, start).finalists()]
    trial = min(trials, key=lambda each: each.cycles) if trials[1:] and trials[0].cycles < math.inf else trials[0]
    others = [each for each in trials if each is not trial]
    others += [_Trial(job, programs, goal, found) for found in trial.found.safer()]
    safer = iter(sorted(others, key=lambda each: each.found.cycles))
    while not (verdict := confirm(job, goal, trial.compiled)).is_met and (another := next(safer, None)):
        trial = another
    return dataclasses.replace(trial.prepared, compiled=trial.compiled, verdict=verdict)


@dataclasses.dataclass
class _Trial:
    job: Job
    programs: Programs
    goal: Goal
    found: Found

    @functools.cached_property
    def prepared(self) -> Prepared:
        self.job.announce("Quantizing")
        calibrated = by_plan(self.found.study.bench, self.found.plan, self.goal.samples)
        return converted(self.job, self.programs, dict.fromkeys(self.programs, calibrated))

    @functools.cached_property
    def compiled(self) -> Compiled:
        return compile_programs(self.job, self.prepared.programs, Exiles())

    @functools.cached_property
    def cycles(self) -> float:
        program = self.compiled.edge.exported_program(*self.programs)
        return self.job.chip.estimated_cycles(program) or math.inf
