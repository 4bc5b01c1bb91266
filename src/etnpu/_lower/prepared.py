"""The programs that are compiled, with all that was decided on the way to them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from etnpu._inputs import Sample, flat_inputs
from etnpu._lower.accuracy import Verdict
from etnpu._lower.compilation import Compiled
from etnpu._lower.job import Programs
from etnpu._quantize.plan import Plan
from etnpu._report.records import Quantization
from etnpu._state import cloned
from etnpu._verify.eager import Model
from etnpu.exir.graph.stored import user_inputs


@dataclass(frozen=True)
class Prepared:
    programs: Programs
    precision: str  # for the summary, such as `fp16` or `8a8w`
    quantized: Mapping[str, Model] | None = None  # The Q/DQ models, which tell quantization error from other faults.
    plan: Plan | None = None
    analyses: tuple[Quantization, ...] = ()
    notes: tuple[str, ...] = ()  # What was done about fp16's range.
    compiled: Compiled | None = None  # if a search had to compile them
    verdict: Verdict | None = None  # What the search then measured.


def export_like(module: torch.nn.Module, program: ExportedProgram, sample: Sample) -> ExportedProgram:
    """Exports `module` with the dynamic sizes of `program`."""
    args, kwargs = cloned(sample)
    shapes = torch.export.ShapesCollection()
    for slot, value in zip(user_inputs(program), flat_inputs(program, args, kwargs)):
        if isinstance(value, torch.Tensor):
            sizes = enumerate(slot.meta["val"].shape)
            shapes[value] = {dim: _dim(program, size) for dim, size in sizes if isinstance(size, torch.SymInt)}
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes if program.range_constraints else None)


def _dim(program: ExportedProgram, size: torch.SymInt) -> Any:
    allowed = program.range_constraints.get(size.node.expr)
    if allowed is None:
        return Dim.AUTO
    return Dim.AUTO(min=int(allowed.lower), max=int(allowed.upper) if allowed.upper.is_Integer else None)
