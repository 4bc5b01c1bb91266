"""`etnpu.verify`: checks its arguments, runs both sides and compares them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.export import ExportedProgram

from etnpu._inputs import flat_inputs
from etnpu._verify.diagnosis import diagnose, is_quantized
from etnpu._verify.eager import Eager, Model
from etnpu._verify.error import relative_error
from etnpu._verify.execution import Lowered, run_lowered, runner_name
from etnpu._verify.result import Verification
from etnpu.exir.program.out_variants import without_out_variants

_FLOAT_TOLERANCE = 0.02
_QUANTIZED_TOLERANCE = 0.1


def verify(
    edge: Lowered,
    model: Model,
    args: tuple,
    kwargs: dict[str, Any] | None = None,
    *,
    quantized: Model | None = None,
    method: str = "forward",
    tolerance: float | None = None,
) -> Verification:
    """Runs a lowered program on the HTP emulator or the TOSA reference model, and compares it with `model`.

    `model` is the float model. `quantized`, the result of `convert_pt2e`, tells quantization error from a wrong
    rewrite. `tolerance` is a share of each output's largest value: by default 0.02, or 0.1 if quantized.
    The result is false on a mismatch, and then names the cause and the first op that diverges.
    """
    program = _program(edge, method)
    for name, value in (("model", model), ("quantized", model if quantized is None else quantized)):
        if not isinstance(value, Model):
            raise TypeError(f"{name} must be a torch.nn.Module or an ExportedProgram, not a {type(value).__name__}.")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple of the model's inputs, such as (x,), not a {type(args).__name__}.")
    if tolerance is None:
        tolerance = _QUANTIZED_TOLERANCE if is_quantized(program) else _FLOAT_TOLERANCE
    elif not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number from 0 up, not {tolerance}.")
    inputs = flat_inputs(program, args, kwargs or {})

    with torch.no_grad():
        eager = Eager(model, args, kwargs or {})
        if len(eager.outputs) != (count := len(program.graph_signature.user_outputs)):
            raise ValueError(
                f"The model returns {len(eager.outputs)} values and the lowered program {count}. "
                "Pass the model that was lowered."
            )
        got = run_lowered(edge, method, inputs)
        errors = [relative_error(*pair) for pair in zip(got, eager.outputs, strict=True)]
        worst = max(errors, default=0.0)
        if worst <= tolerance:
            return Verification(worst, tolerance, runner_name(program))
        mismatch = Verification(worst, tolerance, runner_name(program), output=errors.index(worst))
        converted = None if quantized is None else Eager(quantized, args, kwargs or {})
        return diagnose(mismatch, program, inputs, got, eager, converted)


def _program(edge: Any, method: str) -> ExportedProgram:
    if not isinstance(edge, Lowered):
        raise TypeError(f"etnpu.verify takes what to_edge_transform_and_lower returns, not a {type(edge).__name__}.")
    if method not in edge.methods:
        raise ValueError(f"The program has no method '{method}'. It has: {', '.join(sorted(edge.methods))}.")
    return without_out_variants(edge.exported_program(method))
