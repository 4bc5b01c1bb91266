"""Fits the float methods into the range of fp16, by the job's samples."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable

from torch.export import ExportedProgram

from etnpu._backends import backend_for
from etnpu._errors import brief, is_lack_of_memory
from etnpu._inputs import Sample
from etnpu._lower.job import Job, Programs
from etnpu._lower.prepared import Prepared
from etnpu._lower.shared_state import state_of
from etnpu._range.fit import Fitted, fit_float16
from etnpu._reexport import export_like
from etnpu._runner import inputs_of
from etnpu._samples.choice import telling

_MOST_SAMPLES = 64  # of the calibration


def within_float16(job: Job, programs: Programs) -> Prepared:
    fitted, notes = dict(programs), []
    for name, method in job.methods.items():
        if method.samples:
            job.announce("Checking the range of fp16")
            is_stateful = bool(state_of(method.program))
            some = (
                range(len(method.calibration))[:_MOST_SAMPLES]
                if is_stateful
                else telling(method.calibration, _MOST_SAMPLES)
            )
            examples = [method.example] if method.example else []
            samples = itertools.chain((method.calibration[at] for at in some), method.evaluation, examples)
            if fit := fit_method(job, name, programs[name], samples, pins=True):
                fitted[name] = export_like(fit.module, programs[name], method.example or method.samples[0])
                notes += fit.notes
    return Prepared(fitted, "fp16", notes=tuple(dict.fromkeys(notes)))


def fit_method(
    job: Job, name: str, program: ExportedProgram, samples: Iterable[Sample], *, pins: bool
) -> Fitted | None:
    inputs = (inputs_of(program, sample) for sample in samples)
    try:
        return fit_float16(program, backend_for(job.chip.name), inputs, job.methods[name].judged, pins=pins)
    except (RuntimeError, IndexError) as error:  # such as a custom op that only the NPU has
        if is_lack_of_memory(error):
            raise
        warnings.warn(
            f"The range of fp16 was not checked, since PyTorch cannot run the graph: {brief(error)}", stacklevel=1
        )
        return None
