"""Splits a mismatch among quantization, graph rewrites and the backend, and names the op at fault.

Four results form a chain: the eager model, the quantized model, the lowered graph simulated in PyTorch, and the
compiled program. Each error is the difference between two neighbours.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch.export import ExportedProgram
from torch.fx import Node

from etnpu import _graphs as graphs
from etnpu._inputs import flat_inputs
from etnpu._range.fit import out_of_range
from etnpu._report.collect import describe_op
from etnpu._simulation import State, record, simulate
from etnpu._verify import advice
from etnpu._verify.backend_fault import Fault, FaultFinder
from etnpu._verify.drift import Drift, find_drift
from etnpu._verify.eager import Eager
from etnpu._verify.execution import backends_of
from etnpu._verify.judge import Judge
from etnpu._verify.precision import is_quantized
from etnpu._verify.result import Verification
from etnpu.exir.backend.apart import Crash


@dataclass(frozen=True)
class Trial:
    """The calls of one check, on the lowered methods."""

    programs: Mapping[str, ExportedProgram]
    judge: Judge
    fitted: Mapping[str, ExportedProgram] = field(default_factory=dict)

    def program(self, at: int) -> ExportedProgram:
        return self.programs[self.judge.calls[at].method]

    def inputs(self, at: int) -> list[Any]:
        return flat_inputs(self.program(at), *self.judge.calls[at][1:])

    def state_before(self, at: int) -> State:
        state: State = {}
        for earlier in range(at) if self.judge.eager.is_stateful else ():
            simulate(self.program(earlier), self.inputs(earlier), state=state)
        return state

    def finder(self, at: int) -> FaultFinder:
        return FaultFinder(self.program(at), self.inputs(at), self.state_before(at), self.judge.tolerance)


class Passed(NamedTuple):
    """A call that starts from the program's first state, with eager's outputs."""

    method: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]


@dataclass(frozen=True)
class Finding:
    """A verdict, with what mending needs of its cause."""

    verification: Verification
    fault: Fault | None = None  # only if it is in a delegate
    finder: FaultFinder | None = None
    drift: Drift | None = None
    values: Mapping[Node, Any] = field(default_factory=dict)  # of the graph that has the fault, or the drift's source
    passed: Sequence[Passed] = ()


def diagnose(mismatch: Verification, trial: Trial, got: Any, quantized: Eager | None) -> Finding:
    at, index, judge, tolerance = mismatch.call or 0, mismatch.output or 0, trial.judge, mismatch.tolerance
    program = trial.program(at)
    try:
        simulated = simulate(program, trial.inputs(at), state=trial.state_before(at))[index]
    except Exception as error:  # such as a custom op that only the NPU has
        return Finding(replace(mismatch, explanation=advice.cannot_simulate(error)))

    def distance(result: Any, other: Any = None) -> float:
        return judge.error(at, index, result, other)

    quantization = rewrite = None
    if quantized is not None:
        *_, outputs = quantized.outputs(judge.calls[0 if judge.eager.is_stateful else at : at + 1])
        quantization, rewrite = distance(outputs[index]), distance(simulated, outputs[index])
    elif is_quantized(program):
        quantization = distance(simulated)
    else:
        rewrite = distance(simulated)
    backend = distance(got, simulated)
    result = replace(mismatch, quantization_error=quantization, rewrite_error=rewrite, backend_error=backend)

    if quantization is None and (overflow := _out_of_range(trial, at)):
        node, fault_text = overflow
        return Finding(
            replace(result, cause="range", op=describe_op(node), explanation=advice.out_of_range(fault_text))
        )

    # Rounding noise grows through a quantized model, so a link of the chain may show as much of it as the first does.
    # It takes twice that, or an op that is wrong alone, to put the blame elsewhere.
    noise = 2 * (quantization or 0.0)
    dominant = backend > max(noise, rewrite or 0.0)
    if dominant or backend > tolerance:
        finder = trial.finder(at)
        fault = finder.wrong_op()
        if dominant or (fault and fault.alone):
            return _blaming_backend(result, fault, finder)

    is_rewrite = (rewrite or 0.0) > noise
    if quantization is not None:  # What a link adds to the distance from eager is then all that it answers for.
        result = replace(result, backend_error=min(backend, max(mismatch.error - distance(simulated), 0.0)))
        if rewrite is not None and not is_rewrite:
            result = replace(result, rewrite_error=min(rewrite, max(distance(simulated) - quantization, 0.0)))
    return _with_drift(replace(result, cause="rewrite" if is_rewrite else "quantization"), trial)


def _out_of_range(trial: Trial, at: int) -> tuple[Node, str] | None:
    calls, backends = trial.judge.calls, backends_of(trial.program(at))
    source = trial.fitted.get(calls[at].method) or trial.judge.eager.program(calls[at])
    if source is None or source.dialect == "EDGE" or not any(each.computes_in_fp16 for each in backends):
        return None
    so_far = calls[0 if trial.judge.eager.is_stateful else at : at + 1]
    samples = [flat_inputs(source, *call[1:]) for call in so_far if call.method == calls[at].method]
    return out_of_range(source, backends[0], samples, trial.judge.tolerance)


def diagnose_crash(failed: Verification, trial: Trial, crash: Crash) -> Finding:
    for at, call in enumerate(trial.judge.calls):
        try:
            finder = trial.finder(at)
        except Exception as error:
            return Finding(replace(failed, explanation=f"{advice.crashed(crash)} {advice.cannot_simulate(error)}"))
        if fault := finder.fatal_op():
            return _blaming_backend(replace(failed, call=at, method=call.method), fault, finder)
    return Finding(replace(failed, cause="backend", explanation=f"{advice.crashed(crash)} No one op does that again."))


def _blaming_backend(result: Verification, fault: Fault | None, finder: FaultFinder) -> Finding:
    result = replace(result, cause="backend")
    if fault is None or graphs.delegate_of(fault.ops[0]):
        return Finding(replace(result, explanation=advice.no_op_is_wrong(fault, finder.program)))
    result = replace(result, op=describe_op(fault.ops[0]))
    if fault.ops[0].graph is finder.program.graph:
        return Finding(replace(result, explanation=advice.wrong_kernel(fault)))
    return Finding(replace(result, explanation=advice.wrong_op(fault)), fault, finder, values=finder.values)


def _with_drift(result: Verification, trial: Trial) -> Finding:
    at, judge = result.call or 0, trial.judge
    call, drift, wanted = judge.calls[at], None, {}
    if source := judge.eager.program(call):
        wanted = record(source, flat_inputs(source, call.args, call.kwargs), judge.eager.state_after(judge.calls[:at]))
        got = record(trial.program(at), trial.inputs(at), trial.state_before(at))
        drift = find_drift(source, wanted, got, result.output or 0, result.tolerance)
    if result.cause == "quantization":
        explanation = advice.quantization(drift, judge.bits)
    else:
        explanation = advice.rewrite(drift, after_right_calls=judge.eager.is_stateful and at > 0)
    result = replace(result, op=describe_op(drift.lowered) if drift else None, explanation=explanation)
    return Finding(result, drift=drift, values=wanted)
