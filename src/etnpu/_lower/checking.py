"""Runs a lowered program on the most telling of the job's samples, and compares it with the caller's model."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import torch
from torch.fx import GraphModule

from etnpu._compat.private.torch import tree_leaves
from etnpu._inputs import Call, Sample
from etnpu._judge.scores import largest_error
from etnpu._judge.survey import Survey
from etnpu._lower.advice import beyond_calibration, by_noise
from etnpu._lower.compilation import Compiled
from etnpu._lower.job import Job
from etnpu._lower.prepared import Prepared
from etnpu._lower.shared_state import state_of
from etnpu._quantize.graph import plain_graph
from etnpu._runner import Runner, as_inputs, is_real
from etnpu._samples.choice import telling
from etnpu._verify.check import check
from etnpu._verify.diagnosis import Finding
from etnpu._verify.eager import Eager

_MOST_SAMPLES_FOR_RANGES = 64
_SAMPLES_FOR_SCALES = 8
_EXAMPLE = "the example input"

Labelled = list[tuple[Call, str]]  # Each call, with what the user knows it as.


def check_lowered(job: Job, prepared: Prepared, compiled: Compiled, tolerance: float) -> Finding:
    """Calls that change state keep their order, and the examples then get a load of their own."""
    job.announce("Verifying")
    methods = job.methods.items()
    is_stateful = any(state_of(method.program) for _, method in methods)
    if is_stateful and all(method.turns for _, method in methods):
        samples = _in_their_order(job)
    else:
        chosen = [_chosen(job, prepared, name, tolerance, is_stateful) for name in job.methods]
        # Taking turns, a later method meets the state that each sample of an earlier one leaves.
        samples = list(filter(None, itertools.chain(*itertools.zip_longest(*chosen))))
    examples = [(Call(name, *method.example), _EXAMPLE) for name, method in methods if method.example]
    is_new = [not any(_is_same(call, other) for other, _ in samples) for call, _ in examples]
    runs = [samples, examples * any(is_new)] if is_stateful else [[*itertools.compress(examples, is_new), *samples]]
    findings = []
    for run in filter(None, runs):
        findings.append(_check(job, prepared, compiled, run, tolerance))
        if not findings[-1].verification:
            return findings[-1]
    worst = max((each.verification for each in findings), key=lambda each: each.error)
    return Finding(
        dataclasses.replace(worst, calls=sum(each.verification.calls for each in findings)),
        passed=[one for each in findings for one in each.passed],
    )


def _check(job: Job, prepared: Prepared, compiled: Compiled, run: Labelled, tolerance: float) -> Finding:
    methods = job.methods.items()
    finding = check(
        compiled.serialized,
        Eager({name: method.reference for name, method in methods}, {name: method.program for name, method in methods}),
        [call for call, _ in run],
        quantized=prepared.quantized,
        tolerance=tolerance,
        fitted=prepared.programs,
        for_ranges=lambda: [
            Call(name, *sample)
            for name, m in methods
            for sample in itertools.islice(m.calibration, _MOST_SAMPLES_FOR_RANGES)
        ],
        chosen={name: method.judged for name, method in methods},
    )
    verification = finding.verification
    if verification.call is None:
        return finding
    verification = dataclasses.replace(verification, sample=run[min(verification.call, len(run) - 1)][1])
    if verification.cause == "quantization" and prepared.analyses:
        name = verification.method or "forward"
        errors = _simulated_errors(job, prepared, name, job.methods[name].calibration[:_SAMPLES_FOR_SCALES])
        is_unlike = not verification.sample.startswith("calibration") and max(errors) < min(
            tolerance, verification.error / 3
        )
        analysis = next(each for each in prepared.analyses if each.method == name)
        advice = beyond_calibration(verification.sample) if is_unlike else by_noise(analysis, job.chip)
        verification = dataclasses.replace(verification, explanation=f"The error comes from quantization. {advice}")
    return dataclasses.replace(finding, verification=verification)


def _in_their_order(job: Job) -> Labelled:
    """The start of one list of calls, which goes on at least until each method has had a turn."""
    calls = {
        turn: (Call(name, *sample), f"{'evaluation' if method.evaluation else 'calibration'} call {turn + 1:,}")
        for name, method in job.methods.items()
        for turn, sample in zip(method.turns, method.samples)
    }
    count = max(
        job.settings.max_checked_samples * len(job.methods), *(each.turns[0] + 1 for each in job.methods.values())
    )
    return [calls[turn] for turn in sorted(calls)[:count]]


def _chosen(job: Job, prepared: Prepared, name: str, tolerance: float, is_stateful: bool) -> Labelled:
    method, most = job.methods[name], job.settings.max_checked_samples
    samples, kind = method.samples, "evaluation" if method.evaluation else "calibration"
    if method.checked:
        return [(Call(name, *sample), f"call {at:,} of the check") for at, sample in enumerate(method.checked, 1)]
    if not (method.evaluation or method.calibration):
        return [(Call(name, *sample), _EXAMPLE) for sample in samples]
    is_scored = prepared.quantized and len(method.evaluation) > most and (len(job.methods) == 1 or not is_stateful)
    errors = list(_simulated_errors(job, prepared, name, samples)) if is_scored else []
    if is_stateful:
        first_wrong = next((at for at, error in enumerate(errors) if error > tolerance), 0)
        places: Sequence[int] = range(len(samples))[: max(most, first_wrong + 1)]
    else:
        places = telling(
            samples, most, sorted(range(len(errors)), key=errors.__getitem__, reverse=True)[: -(-most // 3)]
        )
    return [(Call(name, *samples[at]), f"{kind} sample {at + 1:,}") for at in places]


def _simulated_errors(job: Job, prepared: Prepared, name: str, samples: Sequence[Sample]) -> Iterator[float]:
    """Of the Q/DQ model, by sample. A decision counts by the share of it that differs."""
    method = job.methods[name]
    inputs, survey = as_inputs(method.program, samples), Survey.of(floats := plain_graph(method.program))
    with contextlib.suppress(*(IndexError, RuntimeError) * bool(state_of(method.program))):  # A cache may be full.
        for outputs in Runner(floats, survey.watch).outputs(inputs[:_SAMPLES_FOR_SCALES]):
            survey.add(outputs)
    scales, quantized = survey.scales(method.judged), cast(Mapping[str, GraphModule], prepared.quantized)[name]
    with contextlib.suppress(*(IndexError, RuntimeError) * bool(state_of(method.program))):
        for at, (got, want) in enumerate(zip(Runner(quantized).outputs(inputs), Runner(floats).outputs(inputs)), 1):
            job.announce("Verifying", f"simulating sample {at:,} of {len(samples):,}")
            decided = (
                (a != b).double().mean()
                for s, a, b in zip(scales, got, want)
                if s and torch.is_tensor(b) and not is_real(b)
            )
            yield max(largest_error([got], [want], scales, bits=8), *map(float, decided), 0)


def _is_same(call: Call, other: Call) -> bool:
    pairs = zip(tree_leaves(call), tree_leaves(other))
    return all(
        torch.equal(a, b) if torch.is_tensor(a) and torch.is_tensor(b) else type(a) is type(b) and a == b
        for a, b in pairs
    )
