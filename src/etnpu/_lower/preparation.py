"""The step between the float programs and those that are compiled: whatever needs samples to decide."""

from __future__ import annotations

from etnpu._errors import InputError
from etnpu._lower.float_range import within_float16
from etnpu._lower.job import Job, Programs
from etnpu._lower.prepared import Prepared
from etnpu._lower.quantization import quantize
from etnpu._lower.search import search
from etnpu._lower.settings import AUTO
from etnpu._lower.unseen import with_room_for_the_unseen
from etnpu._verify.precision import is_quantized


def prepare(job: Job, programs: Programs) -> Prepared:
    """`programs` are the job's own, or copies of them with the notes that mending has added. They stay unchanged."""
    chip, scheme, came_quantized = job.chip, job.settings.scheme, any(map(is_quantized, programs.values()))
    if not came_quantized and (job.settings.quantizes or chip.float_type == "fp16"):
        programs = with_room_for_the_unseen(job, programs)
    if not job.settings.quantizes:
        if came_quantized:
            return Prepared(programs, "already quantized")
        if chip.float_type is None:
            raise InputError(f'{chip.name} runs only quantized models. Add `quantize="8a8w"` and `calibration`.')
        return within_float16(job, programs) if chip.float_type == "fp16" else Prepared(programs, chip.float_type)
    if came_quantized:
        raise InputError(f"The model is quantized already. Leave out `{'quantize' if scheme else 'plan'}`.")
    if not chip.schemes or scheme not in (*chip.schemes, AUTO, None):
        way_out = f"Choose from {', '.join(chip.schemes)}, {AUTO}." if chip.schemes else "It runs only float models."
        raise InputError(f"{chip.name} has no quantization{f' {scheme!r}' if scheme else ''}. {way_out}")
    for name, method in job.methods.items():
        if not method.calibration:
            raise InputError(f"`calibration` has no samples for the method '{name}'.")
    if len(programs) > 1 and scheme in (AUTO, None):
        raise InputError("A search or a plan is for a model of one method. With several, name a scheme in `quantize`.")
    job.announce("Quantizing")
    return search(job, programs) if scheme == AUTO else quantize(job, programs)
