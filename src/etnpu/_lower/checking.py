"""Runs a lowered program on the job's samples, and compares it with the caller's model."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

from etnpu._inputs import Call, Sample
from etnpu._lower.compilation import Compiled
from etnpu._lower.job import Job
from etnpu._lower.prepared import Prepared
from etnpu._verify.check import check
from etnpu._verify.diagnosis import Finding
from etnpu._verify.eager import Eager

_MOST_SAMPLES_FOR_RANGES = 64


def check_lowered(job: Job, prepared: Prepared, compiled: Compiled) -> Finding:
    job.announce("Verifying")
    methods = job.methods.items()
    return check(
        compiled.serialized,
        Eager({name: method.reference for name, method in methods}, {name: method.program for name, method in methods}),
        _calls({name: method.samples for name, method in methods}, job.settings.max_checked_samples),
        quantized=prepared.quantized,
        tolerance=prepared.tolerance if job.settings.tolerance is None else job.settings.tolerance,
        fitted=prepared.programs,
        for_ranges=lambda: _calls({name: method.calibration for name, method in methods}, _MOST_SAMPLES_FOR_RANGES),
    )


def _calls(samples: Mapping[str, Iterable[Sample]], most: int) -> list[Call]:
    return [Call(method, *sample) for method, each in samples.items() for sample in itertools.islice(each, most)]
