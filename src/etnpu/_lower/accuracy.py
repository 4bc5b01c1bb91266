"""Holds a compiled model to `min_sqnr` and `metric`, on all the samples that it is scored on."""

from __future__ import annotations

import dataclasses

from etnpu._errors import InputError
from etnpu._judge.goal import Goal
from etnpu._judge.scores import noise_weights
from etnpu._judge.survey import Survey
from etnpu._lower.compilation import Compiled
from etnpu._lower.job import Job
from etnpu._quantize.graph import plain_graph
from etnpu._quantize.held_out import split
from etnpu._report import wording
from etnpu._runner import Runner, as_inputs
from etnpu._verify.execution import run_lowered, runner_name
from etnpu.exir.backend.apart import Crash

_MOST_CALIBRATION_SAMPLES = 32


@dataclasses.dataclass(frozen=True)
class Verdict:
    is_met: bool
    text: str


def goal_of(job: Job) -> Goal:
    """Its samples are the evaluation's, or those that calibration leaves out, or failing both, some that it sees."""
    ((_, method), *others) = job.methods.items()
    if others:
        raise InputError("`min_sqnr` and `metric` are for a model of one method. With several, use `tolerance`.")
    held_out = split(as_inputs(method.program, method.calibration), job.held_out)[1] if job.held_out else ()
    samples = (
        as_inputs(method.program, method.checked or method.evaluation)
        or held_out
        or as_inputs(method.program, method.samples)[:_MOST_CALIBRATION_SAMPLES]
    )
    survey = Survey.of(module := plain_graph(method.program))
    reference = list(map(survey.add, Runner(module, survey.watch).outputs(samples)))
    scales = survey.scales(method.judged)
    if job.demand.min_sqnr is not None and not any(noise_weights(reference, scales)):
        raise InputError(
            "The model returns no floats but zeros, so it has no SQNR. Export it with the scores that it decides by, "
            "or give etnpu.lower a metric in place of `min_sqnr`."
        )
    return Goal(samples, reference, scales, method.program.call_spec.out_spec, job.demand)


def confirm(job: Job, goal: Goal, compiled: Compiled) -> Verdict:
    job.announce("Confirming the accuracy")
    (name,) = job.methods
    try:
        outputs = run_lowered(compiled.serialized, [(name, sample) for sample in goal.samples])
    except Crash as crash:
        return Verdict(False, f"Running it crashed ({crash}).")
    are_unseen = job.methods[name].evaluation or job.held_out
    samples = wording.count(len(outputs), "unseen sample" if are_unseen else "sample")
    runner = runner_name([compiled.edge.exported_program(name)])
    return Verdict(goal.is_met(outputs), f"On {runner} and {samples}, it has {goal.reached(outputs)}.")
