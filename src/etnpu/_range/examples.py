"""Under `install()`, mends an overflow of fp16 that a program's example inputs show."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._backends import backend_of_delegate
from etnpu._errors import is_lack_of_memory
from etnpu._inputs import flat_inputs
from etnpu._range.fit import fit_float16
from etnpu._reexport import export_like
from etnpu._runner import is_real
from etnpu._simulation import simulate
from etnpu.backends.transforms.precision.masks import mask_gains
from etnpu.backends.transforms.precision.retype import finite_peak
from etnpu.exir import options
from etnpu.exir.backend.backend import Backend
from etnpu.exir.graph.encoding import FP16_MAX
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.stored import Stored


def fitting_examples(is_fp16: Callable[[Any], bool], stock: Callable[..., ExportedProgram]) -> Callable[..., Any]:
    """Extends QNN's export pipeline, which edits its program in place."""

    @functools.wraps(stock)
    def transform(manager: Any, exported_program: ExportedProgram) -> ExportedProgram:
        if options.current().probes_examples and is_fp16(manager) and _overflows(program := exported_program):
            inputs = flat_inputs(program, *program.example_inputs)
            backend = cast(Backend, backend_of_delegate("QnnBackend"))
            with torch.no_grad():
                fit = fit_float16(program, backend, [inputs], pins=True)
            if fit:
                vars(program).update(vars(export_like(fit.module, program, program.example_inputs)))
                for note in fit.notes:
                    warnings.warn(note, stacklevel=1)
        return stock(manager, exported_program)

    return transform


def _overflows(program: ExportedProgram) -> bool:
    """One run of the graph as it is, which is all that most programs pay."""
    if program.example_inputs is None or any(is_op(node, Kind.CONVERSION) for node in program.graph.nodes):
        return False
    masks, peaks = mask_gains(program.graph_module, Stored.of(program)), [0.0]
    types = (torch.float32, torch.bfloat16) if options.current().bfloat16_as_float16 else (torch.float32,)

    def watch(node: Node, value: Any) -> Any:
        if is_real(value) and value.dtype in types and node not in masks and not is_op(node, Kind.MOVE | Kind.COPY):
            peaks.append(finite_peak(value))
        return value

    try:
        with torch.no_grad():
            simulate(program, flat_inputs(program, *program.example_inputs), watch=watch)
    except Exception as error:  # The examples may be fake or senseless, and a custom op may have no kernel here.
        if is_lack_of_memory(error):
            raise
        return False
    return max(peaks) > FP16_MAX
