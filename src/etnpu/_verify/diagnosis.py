"""Splits a mismatch among quantization, graph rewrites and the backend, and names the op at fault.

Four results form a chain: the eager model, the quantized model, the lowered graph simulated in PyTorch, and the
compiled program. Each error is the difference between two neighbours.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram

from etnpu._report.collect import describe_op
from etnpu._report.records import Op
from etnpu._verify import graphs
from etnpu._verify.backend_fault import Fault, find_backend_fault
from etnpu._verify.drift import find_drift
from etnpu._verify.eager import Eager
from etnpu._verify.error import relative_error
from etnpu._verify.result import Verification, percent
from etnpu._verify.simulation import folded_encodings, simulate

_ADVICE = {
    "quantization": "The error comes from quantization. Calibrate on data like the real inputs, "
    "use 16-bit activations, or leave the op in float.",
    "rewrite": "The error comes from a rewrite of the graph before it was compiled, or the program was lowered from "
    "another model or other weights. If it was not, report it as a bug.",
}


def is_quantized(program: ExportedProgram) -> bool:
    for delegate in (None, *graphs.delegates(program)):
        encodings = folded_encodings(delegate)
        nodes = (delegate.original_module if delegate else program).graph.nodes
        if any(graphs.is_dequantize(node) or encodings(node) for node in nodes):
            return True
    return False


def diagnose(
    mismatch: Verification,
    program: ExportedProgram,
    inputs: Sequence[Any],
    got: Sequence[Any],
    eager: Eager,
    quantized: Eager | None,
) -> Verification:
    index, tolerance = mismatch.output or 0, mismatch.tolerance
    try:
        simulated = simulate(program, inputs)[index]
    except Exception as error:  # such as a custom op that only the NPU has
        why = str(error).partition("\n")[0]
        return dataclasses.replace(mismatch, explanation=f"No cause was found: PyTorch cannot run the graph ({why}).")

    quantization = rewrite = None
    if quantized is not None:
        quantization = relative_error(quantized.outputs[index], eager.outputs[index])
        rewrite = relative_error(simulated, quantized.outputs[index])
    elif is_quantized(program):
        quantization = relative_error(simulated, eager.outputs[index])
    else:
        rewrite = relative_error(simulated, eager.outputs[index])
    backend = relative_error(got[index], simulated)
    result = dataclasses.replace(
        mismatch, quantization_error=quantization, rewrite_error=rewrite, backend_error=backend
    )

    # Rounding noise grows through a quantized model, so a link of the chain may show as much of it as the first does.
    # It takes twice that, or an op that is wrong alone, to put the blame elsewhere.
    quantization, rewrite = quantization or 0.0, rewrite or 0.0
    dominant = backend > max(2 * quantization, rewrite)
    if dominant or backend > tolerance:
        fault = find_backend_fault(program, inputs, tolerance)
        if dominant or (fault and fault.alone):
            op, explanation = _explain(fault, program)
            return dataclasses.replace(result, cause="backend", op=op, explanation=explanation)

    result = dataclasses.replace(result, cause="rewrite" if rewrite > 2 * quantization else "quantization")
    captured = eager.program()
    drift = captured and find_drift(captured, program, inputs, index, tolerance)
    measured = f"Its result is off by {percent(drift[1])}. " if drift else ""
    op = describe_op(drift[0]) if drift else None
    return dataclasses.replace(result, op=op, explanation=measured + _ADVICE[str(result.cause)])


def _explain(fault: Fault | None, program: ExportedProgram) -> tuple[Op | None, str]:
    if fault is None or graphs.delegate_of(fault.ops[0]):
        where = f"The delegate {fault.ops[0].args[0]}" if fault else "The compiled program"
        return None, f"{where} is wrong, but none of its ops is when they are compiled again.{_state_hint(program)}"
    op = describe_op(fault.ops[0])
    if fault.ops[0].graph is program.graph:
        return op, f"ExecuTorch's CPU kernel for it is off by {percent(fault.error)}. Write it with other ops."
    partners = ", ".join(node.name for node in fault.ops[1:4]) + (" and more" if fault.ops[4:] else "")
    subject = f"It runs as one with {partners}, and" if partners else "It"
    if fault.alone:
        finding = f"{subject} is off by {percent(fault.error)} on the inputs that it got."
    else:
        finding = (
            f"{subject} is right alone, but off by {percent(fault.error)} when compiled with the ops before it: "
            "the backend fuses them wrongly, or their rounding adds up."
        )
    return op, f"{finding} Skip this node to run it on the CPU."


def _state_hint(program: ExportedProgram) -> str:
    programs = [program, *(delegate.original_module for delegate in graphs.delegates(program))]
    if not any(each.graph_signature.buffers_to_mutate for each in programs):
        return ""
    return (
        " The model writes to a buffer, whose first value a .pte leaves undefined. To keep it, serialize with "
        "InitializedMutableBufferPass and, for QNN, lower with skip_mutable_buffer=True."
    )
