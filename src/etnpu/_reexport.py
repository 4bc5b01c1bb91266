"""Makes a program again of a graph module that came from one and has been rewritten."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule

from etnpu._inputs import Sample, flat_inputs
from etnpu._state import cloned
from etnpu.exir.graph.stored import user_inputs
from etnpu.exir.speed.lifting import is_plain, lifted


def export_like(module: GraphModule, program: ExportedProgram, sample: Sample) -> ExportedProgram:
    """`module` with the inputs, outputs and dynamic sizes of `program`."""
    args, kwargs = cloned(sample)
    values = flat_inputs(program, args, kwargs)
    if not program.range_constraints and is_plain(module, program, values):
        return lifted(module, program, values, (args, kwargs))
    shapes = torch.export.ShapesCollection()
    for slot, value in zip(user_inputs(program), values):
        if isinstance(value, Tensor):
            sizes = enumerate(slot.meta["val"].shape)
            shapes[value] = {dim: _dim(program, size) for dim, size in sizes if isinstance(size, torch.SymInt)}
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes if program.range_constraints else None)


def _dim(program: ExportedProgram, size: torch.SymInt) -> Any:
    allowed = program.range_constraints.get(size.node.expr)
    if allowed is None:
        return Dim.AUTO
    return Dim.AUTO(min=int(allowed.lower), max=int(allowed.upper) if allowed.upper.is_Integer else None)
