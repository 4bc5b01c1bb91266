"""The step between the float programs and those that are compiled: whatever needs samples to decide."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from etnpu._errors import InputError
from etnpu._inputs import Sample
from etnpu._lower.job import Job, Programs
from etnpu._lower.quantization import export_like, quantize
from etnpu._verify.eager import Model
from etnpu._verify.precision import is_quantized


@dataclass(frozen=True)
class Prepared:
    programs: Programs
    precision: str  # for the summary, such as `fp16` or `8a8w`
    quantized: Mapping[str, Model] | None = None  # The Q/DQ models, which tell quantization error from other faults.


def prepare(job: Job, programs: Programs) -> Prepared:
    """`programs` are the job's own, or copies of them with the notes that mending has added. They stay unchanged."""
    scheme = job.settings.quantize and str(job.settings.quantize).lower()
    precision = _precision(job, scheme, any(map(is_quantized, programs.values())))
    if scheme is None:
        return Prepared(programs, precision)
    job.announce("Quantizing")
    modules, exported = {}, {}
    for name, method in job.methods.items():
        if not method.calibration:
            raise InputError(f"`calibration` has no samples for the method '{name}'.")
        modules[name] = quantize(programs[name], job.chip.quantizer(scheme), _counted(method.calibration, job))
        exported[name] = export_like(modules[name], programs[name], method.example or method.calibration[0])
    return Prepared(exported, precision, modules)


def _precision(job: Job, scheme: str | None, came_quantized: bool) -> str:
    chip = job.chip
    if scheme is None:
        if not came_quantized and chip.float_type is None:
            raise InputError(f'{chip.name} runs only quantized models. Add `quantize="8a8w"` and `calibration`.')
        return "already quantized" if came_quantized else str(chip.float_type)
    if came_quantized:
        raise InputError("The model is quantized already. Leave out `quantize`.")
    if scheme not in chip.schemes:
        way_out = f"Choose from {', '.join(chip.schemes)}." if chip.schemes else "It runs only float models."
        raise InputError(f"{chip.name} has no quantization '{scheme}'. {way_out}")
    return scheme


def _counted(samples: Sequence[Sample], job: Job) -> Iterator[Sample]:
    for number, sample in enumerate(samples, 1):
        job.announce("Quantizing", f"sample {number:,} of {len(samples):,}")
        yield sample
