"""ExecuTorch's bundled program: the .pte with the checked samples and eager's outputs for them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
from executorch.devtools.bundled_program.core import BundledProgram
from executorch.devtools.bundled_program.serialize import serialize_from_bundled_program_to_flatbuffer
from executorch.exir import ExecutorchProgramManager

from etnpu._errors import InputError
from etnpu._lower.boundaries import in_programs_form
from etnpu._report.result import Report
from etnpu._verify.diagnosis import Passed
from etnpu.exir.backend.runtime import laid_out
from etnpu.exir.graph.stored import user_inputs

_MOST_BYTES = 2**28  # ExecuTorch spells every byte out in JSON on the way.


def bundled(program: ExecutorchProgramManager, report: Report, samples: Sequence[Passed]) -> bytes:
    if not samples:
        raise InputError(
            "A .bpte holds the samples that passed the check, and there are none. Lower with `verify=True`."
        )
    if len(program.buffer) > _MOST_BYTES:
        raise InputError(
            f"A .bpte is for a program of up to {_MOST_BYTES >> 20} MiB. Save a .pte, and check it with `device`."
        )
    suites = []
    for method in report.methods:
        boundaries = [each for each in report.boundaries if each.method == method.name]
        slots = [slot.meta.get("val") for slot in user_inputs(program.exported_program(method.name))]
        cases = []
        for _, inputs, outputs in (each for each in samples if each.method == method.name):
            if len(outputs) != len(method.outputs) or method.state or not all(map(torch.is_tensor, outputs)):
                raise InputError(
                    f"A .bpte cannot check '{method.name}', which returns numbers, its inputs or its state."
                )
            given = list(map(laid_out, in_programs_form(inputs, boundaries, "input"), slots))
            wanted = in_programs_form(outputs, boundaries, "output")
            cases.append(
                MethodTestCase(given, [each.detach().clone(memory_format=torch.contiguous_format) for each in wanted])
            )
        suites += [MethodTestSuite(method.name, cases)] if cases else []
    return serialize_from_bundled_program_to_flatbuffer(BundledProgram(program, suites))
