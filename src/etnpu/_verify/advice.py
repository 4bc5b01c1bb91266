"""The last line of a failed verification: what was found, and what the user can do about it."""

from __future__ import annotations

from torch.export import ExportedProgram

from etnpu import _graphs as graphs
from etnpu._verify.backend_fault import Fault
from etnpu._verify.drift import Drift
from etnpu._verify.result import percent
from etnpu.exir.backend.apart import Crash
from etnpu.exir.state.buffers import is_stateful
from etnpu.exir.state.placement import is_for_an_npu


def quantization(drift: Drift | None, activation_bits: int | None) -> str:
    wider = "use 16-bit activations" if activation_bits == 8 else "use wider weights, or float where the target has it"
    return (
        f"{_off_by(drift)}The error comes from quantization. Calibrate on more data like the real inputs, or {wider}."
    )


def rewrite(drift: Drift | None, *, after_right_calls: bool) -> str:
    state = "Earlier calls match, so the program may not update its state as the model does. " * after_right_calls
    return (
        f"{_off_by(drift)}{state}The error comes from a rewrite of the graph before it was compiled, or the program "
        "was lowered from another model or other weights. If it was not, report it as a bug."
    )


def out_of_range(fault: str) -> str:
    return (
        f"{fault}. Skipping the op does not help: its neighbours hold the same values. With samples like this one as "
        "its calibration, etnpu.lower rescales the tensor, or leaves the ops around it on the CPU."
    )


def wrong_op(fault: Fault) -> str:
    partners = ", ".join(node.name for node in fault.ops[1:4]) + (" and more" if fault.ops[4:] else "")
    subject = f"It runs as one with {partners}, and" if partners else "It"
    return f"{subject} {what_it_does(fault)}. Skip this node to run it on the CPU."


def what_it_does(fault: Fault) -> str:
    if fault.crash:
        return f"crashes the emulator ({fault.crash}){' after the ops before it' * (not fault.alone)}"
    if fault.alone:
        return f"is off by {percent(fault.error)} on the inputs that it got"
    return (
        f"is right alone, but off by {percent(fault.error)} when compiled with the ops before it: "
        "the backend fuses them wrongly, or their rounding adds up"
    )


def wrong_kernel(fault: Fault) -> str:
    does = f"crashes ({fault.crash})" if fault.crash else f"is off by {percent(fault.error)}"
    return f"ExecuTorch's CPU kernel for it {does}. Write it with other ops."


def no_op_is_wrong(fault: Fault | None, program: ExportedProgram) -> str:
    where = f"The delegate {fault.ops[0].args[0]}" if fault else "The compiled program"
    return f"{where} is wrong, but none of its ops is when they are compiled again.{_state_hint(program)}"


def crashed(crash: Crash) -> str:
    return f"The emulator crashed ({crash})."


def cannot_simulate(error: Exception) -> str:
    why = str(error).partition("\n")[0]
    return f"No cause was found: PyTorch cannot run the graph ({why})."


def _off_by(drift: Drift | None) -> str:
    return f"Its result is off by {percent(drift.error)}. " if drift else ""


def _state_hint(program: ExportedProgram) -> str:
    programs = [program, *(delegate.original_module for delegate in graphs.delegates(program))]
    if is_for_an_npu(program) or not any(map(is_stateful, programs)):
        return ""
    return (
        " The model writes to a buffer, whose first value a .pte leaves undefined. To keep it, lower for an NPU "
        "after etnpu.install(), or serialize with InitializedMutableBufferPass."
    )
