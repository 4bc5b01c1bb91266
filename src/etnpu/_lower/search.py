"""`quantize="auto"`: compiles what the search on the simulation finds, and confirms it on the NPU's desktop runner."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from etnpu._errors import CheckError, InputError
from etnpu._judge.goal import Goal
from etnpu._judge.scores import Outputs, powers
from etnpu._lower.compilation import Compiled, compile_programs
from etnpu._lower.job import Job, Programs
from etnpu._lower.prepared import Prepared
from etnpu._lower.quantization import converted, first_plan, workbench
from etnpu._quantize.calibrated import by_plan
from etnpu._quantize.held_out import share_of
from etnpu._quantize.search import Found, Search
from etnpu._report import wording
from etnpu._report.records import Quantization
from etnpu._report.result import Report
from etnpu._runner import Inputs, Runner
from etnpu._verify.execution import run_lowered, runner_name
from etnpu.exir.backend.apart import Crash
from etnpu.exir.backend.faults import Exiles

DEFAULT_MIN_SQNR = 25.0
_MOST_LIMITS = 5


def search(job: Job, programs: Programs) -> Prepared:
    ((name, program),) = programs.items()
    method = job.methods[name]
    held_out = 0 if method.evaluation else share_of(len(method.calibration))
    start = dataclasses.replace(first_plan(job), scheme=job.chip.schemes[0], held_out=held_out)
    bench, unseen = workbench(job, name, program, start)
    goal = _goal(job, unseen, list(Runner(bench.base).outputs(unseen)), program.call_spec.out_spec)
    trials = [_Trial(job, programs, goal, found) for found in Search(bench, goal, start).finalists()]
    if not trials[0].found.is_enough:
        simulated = list(trials[0].found.study.runner(trials[0].found.step)(unseen))
        raise _shortfall(job, f"In simulation the most accurate has {goal.reached(simulated)}", trials[0].analysis)
    trial = min(trials, key=lambda each: each.cycles) if trials[1:] and trials[0].cycles < math.inf else trials[0]
    others = [each for each in trials if each is not trial]
    others += [_Trial(job, programs, goal, found) for found in trial.found.safer()]
    safer = iter(sorted(others, key=lambda each: each.found.cycles))
    while not goal.is_met(outputs := trial.run()):
        if (another := next(safer, None)) is None:
            runner = runner_name([trial.compiled.edge.exported_program(name)])
            raise _shortfall(job, f"On {runner} the most accurate has {goal.reached(outputs)}", trial.analysis)
        trial = another
    return dataclasses.replace(trial.prepared, compiled=trial.compiled, reached=trial.verdict(outputs))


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

    @property
    def analysis(self) -> Quantization:
        return self.prepared.analyses[0]

    @functools.cached_property
    def cycles(self) -> float:
        program = self.compiled.edge.exported_program(*self.programs)
        return self.job.chip.estimated_cycles(program) or math.inf

    def run(self) -> Outputs:
        self.job.announce("Confirming the accuracy")
        calls = [(name, sample) for name in self.programs for sample in self.goal.samples]
        try:
            return run_lowered(self.compiled.serialized, calls)
        except Crash as crash:
            raise CheckError(
                f"The chosen mix could not be confirmed, since running it crashed ({crash}). "
                "Name a scheme in `quantize`, and `verify=True` finds the op at fault."
            ) from None

    def verdict(self, outputs: Outputs) -> str:
        runner = runner_name([self.compiled.edge.exported_program(*self.programs)])
        samples = wording.count(len(outputs), "unseen sample")
        return f"On {runner} and {samples}, it has {self.goal.reached(outputs)}."


def _goal(job: Job, samples: Sequence[Inputs], reference: Outputs, structure: Any) -> Goal:
    settings = job.settings
    min_sqnr = DEFAULT_MIN_SQNR if settings.min_sqnr is None and settings.metric is None else settings.min_sqnr
    if min_sqnr is not None and not any(powers(reference)):
        raise InputError(
            "The model returns no floats but zeros, so it has no SQNR to search by. Export it with the scores that "
            "it decides by, or give etnpu.lower a metric in place of `min_sqnr`."
        )
    return Goal(samples, reference, structure, min_sqnr, settings.metric, settings.min_metric or 0.0)


def _shortfall(job: Job, reached: str, analysis: Quantization) -> CheckError:
    limits = [
        f"\n  {wording.noise_source(op)}\n    {wording.short_source(op.source)}".rstrip()
        for op in wording.most_sensitive(analysis, _MOST_LIMITS)
    ]
    way_out = "Lower the target"
    way_out += "." if job.chip.float_type else ", or leave such ops to the CPU with `keep_float`."
    text = f"No mix on {job.chip.name} meets the target. {reached}.{' Of its noise:' * bool(limits)}{''.join(limits)}"
    return CheckError(wording.printable(f"{text}\n{way_out}"), Report((), (), (analysis,)))
