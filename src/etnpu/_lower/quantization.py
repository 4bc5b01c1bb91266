"""Post-training quantization of an exported program."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from etnpu._inputs import Sample, flat_inputs
from etnpu._state import cloned, restoring
from etnpu.exir.program.weights import user_inputs


def quantize(program: ExportedProgram, quantizer: Any, samples: Iterable[Sample]) -> torch.nn.Module:
    """Leaves `program` as it is, to be the reference: quantizers edit weights in place."""
    module = copy.deepcopy(program).module(check_guards=False)
    buffers = list(module.buffers())  # Before the observers add theirs.
    observed = prepare_pt2e(module, quantizer)
    with restoring(buffers):
        for sample in samples:
            args, kwargs = cloned(sample)
            observed(*args, **kwargs)
    return convert_pt2e(observed)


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
