"""`etnpu.verify`: checks its arguments, runs both sides and compares them."""

from __future__ import annotations

import dataclasses
import math
import statistics
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from etnpu import _graphs as graphs
from etnpu._backends import backend_of_delegate
from etnpu._device import Device
from etnpu._errors import InputError, check_tolerance
from etnpu._inputs import Call, flat_inputs
from etnpu._judge.demand import Demand
from etnpu._outputs import chosen_outputs, output_names
from etnpu._runner import is_real
from etnpu._samples.samples import samples_for
from etnpu._verify.diagnosis import Finding, Passed, Trial, diagnose, diagnose_crash
from etnpu._verify.eager import Eager, Model
from etnpu._verify.execution import Lowered, checking_on, run_lowered, runner_name
from etnpu._verify.judge import Chosen, Judge
from etnpu._verify.precision import activation_bits, is_quantized
from etnpu._verify.result import Verification
from etnpu._verify.scores import scores
from etnpu.exir.backend.apart import Crash
from etnpu.exir.backend.runtime import current_site
from etnpu.exir.graph.out_variants import without_out_variants


def verify(
    edge: Lowered,
    model: Model | Mapping[str, Model],
    args: tuple | Mapping[str, tuple],
    kwargs: dict[str, Any] | None = None,
    *,
    samples: Any = None,
    quantized: Model | Mapping[str, Model] | None = None,
    method: str = "forward",
    tolerance: float | None = None,
    checked_outputs: Collection[int | str] = (),
    device: Device | None = None,
) -> Verification:
    """Runs a lowered program on the HTP emulator or the TOSA reference model, and compares it with `model`.

    `model` is the float model. `args` are those of one call, or by method, of calls in that order. `samples` are
    further calls. `quantized`, the result of `convert_pt2e`, tells quantization error from a wrong rewrite.
    `tolerance` is a share of the size of each part of an output: by default 0.02, or 0.1 if quantized.
    `checked_outputs` are the positions or names of the outputs that count, and by default all do.
    With a `device`, the program runs there, and the result has the measured time.
    The result is false on a mismatch, and then names the cause and the first op that diverges.
    """
    if not isinstance(edge, Lowered):
        raise TypeError(f"etnpu.verify takes what to_edge_transform_and_lower returns, not a {type(edge).__name__}.")
    by_method = args if isinstance(args, Mapping) else {method: args}
    if not by_method or not all(isinstance(each, tuple) for each in by_method.values()):
        raise TypeError(f"args must be a tuple of the model's inputs, such as (x,), not a {type(args).__name__}.")
    further = samples if isinstance(args, Mapping) else {method: samples}
    if not isinstance(further, Mapping | None) or not set(further or ()) <= set(by_method):
        raise TypeError("Where args are given by method, samples must be a dict with those methods as keys.")
    calls = []
    for name, example in by_method.items():
        if name not in edge.methods:
            raise ValueError(f"The program has no method '{name}'. It has: {', '.join(sorted(edge.methods))}.")
        calls.append(Call(name, example, kwargs or {}))
        calls += [Call(name, *each) for each in samples_for(edge.exported_program(name), (further or {}).get(name))]
    check_tolerance(tolerance)
    eager = Eager(_by_method("model", model, by_method))
    converted = None if quantized is None else _by_method("quantized", quantized, by_method)
    chosen = chosen_outputs({name: edge.exported_program(name) for name in by_method}, checked_outputs)
    lowered: Any = (each for name in by_method for each in graphs.delegates(edge.exported_program(name)))
    first: Any = next((each for each in lowered if backend_of_delegate(each.backend_id)), None)
    if device is not None and first is None:
        raise InputError("`device` has no effect, since nothing in the program is for an NPU.")
    backend: Any = first and backend_of_delegate(first.backend_id)
    with checking_on(device, backend, backend.chip_of(first) if device else ""):
        return check(edge, eager, calls, quantized=converted, tolerance=tolerance, chosen=chosen).verification


@torch.no_grad()
def check(
    lowered: Lowered,
    eager: Eager,
    calls: Sequence[Call],
    *,
    quantized: Mapping[str, Model] | None = None,
    tolerance: float | None = None,
    for_ranges: Callable[[], Sequence[Call]] = tuple,
    fitted: Mapping[str, ExportedProgram] | None = None,
    chosen: Chosen | None = None,
) -> Finding:
    """`for_ranges` gives samples that only eager runs.

    `fitted` are the programs that were lowered, where their ranges are not the model's.
    """
    programs = {m: without_out_variants(lowered.exported_program(m)) for m in dict.fromkeys(c.method for c in calls)}
    _warn_if_constant([flat_inputs(programs[method], args, kwargs) for method, args, kwargs in calls])
    if tolerance is None:
        tolerance = Demand().most_error(is_quantized=any(map(is_quantized, programs.values())))
    judge = Judge(
        eager, calls, tolerance, min(filter(None, map(activation_bits, programs.values())), default=None), chosen or {}
    )
    _check_output_counts(programs, judge)
    trial = Trial(programs, judge, fitted or {})
    failed = Verification(math.inf, tolerance, runner_name(programs.values()), len(judge.calls))
    draws: list[float] = []
    timed = {method: len(each) for method, each in current_site().milliseconds.items()}
    try:
        got = run_lowered(lowered, [(c.method, trial.inputs(at)) for at, c in enumerate(judge.calls)], draws)
    except Crash as crash:
        return diagnose_crash(failed, trial, crash)

    if _worst(judge.errors(got)) > tolerance and (further := for_ranges()):
        judge.take_ranges_from(further)
    random = judge.leave_out_random_outputs() if draws != judge.draws else []
    errors, (sqnr, top1) = judge.errors(got), scores(programs, judge, got)
    result = dataclasses.replace(failed, error=_worst(errors), sqnr=sqnr, top1=top1, random_outputs=tuple(random))
    times = {method: each[timed.get(method, 0) :] for method, each in current_site().milliseconds.items()}
    measured = {method: statistics.median(each) for method, each in times.items() if each and method in programs}
    result = dataclasses.replace(result, milliseconds=measured)
    if result:
        passed = [Passed(each.method, trial.inputs(at), judge.wanted[at]) for at, each in enumerate(judge.calls)]
        return Finding(result, passed=passed[:1] if eager.is_stateful else passed)
    # Wrong state spoils all later calls, so there the first mismatch is the one to explain.
    wrong = [at for at, each in enumerate(errors) if not dataclasses.replace(failed, error=_worst([each]))]
    at = wrong[0] if eager.is_stateful else max(wrong, key=lambda each: max(errors[each]))
    output = errors[at].index(max(errors[at]))
    method = judge.calls[at].method
    name, place = output_names(programs[method])[output], _worst_place(judge, at, output, got[at][output])
    result = dataclasses.replace(result, error=errors[at][output], output=output, output_name=name, place=place)
    result = dataclasses.replace(result, call=at, method=method)
    return diagnose(result, trial, got[at][output], None if quantized is None else Eager(quantized))


def _worst_place(judge: Judge, at: int, output: int, got: Any) -> str:
    wanted, scale = judge.wanted[at][output], judge.scales[judge.calls[at].method][output]
    if not (scale and is_real(wanted) and wanted.dim() and getattr(got, "shape", None) == wanted.shape):
        return ""
    index = tuple(map(int, torch.unravel_index(scale.errors(got, wanted, judge.bits).argmax(), wanted.shape)))
    size = float(scale.sizes.expand_as(wanted)[index])
    return (
        f"At {list(index)} it is {got[index]:.4g} and should be {wanted[index]:.4g}, among values of up to {size:.3g}."
    )


def _worst(errors: Sequence[Sequence[float]]) -> float:
    return max((error for each in errors for error in each), default=0.0)


def _by_method(argument: str, given: Any, methods: Mapping[str, Any]) -> dict[str, Model]:
    models: Any = {method: given.get(method) if isinstance(given, Mapping) else given for method in methods}
    for each in models.values():
        if not isinstance(each, Model):
            raise TypeError(f"{argument} must be a torch.nn.Module or an ExportedProgram, not a {type(each).__name__}.")
    return models


def _check_output_counts(programs: Mapping[str, ExportedProgram], judge: Judge) -> None:
    for call, outputs in zip(judge.calls, judge.wanted):
        if len(outputs) != (count := len(programs[call.method].graph_signature.user_outputs)):
            raise ValueError(
                f"The model returns {len(outputs)} values and the lowered program {count}. "
                "Pass the model that was lowered."
            )


def _warn_if_constant(samples: Sequence[Sequence[Any]]) -> None:
    tensors = [x for x in samples[0] if isinstance(x, torch.Tensor) and x.numel() > 1]
    if len(samples) == 1 and tensors and all((x == x.flatten()[0]).all() for x in tensors):
        warnings.warn(
            "The only sample has the same value in every element, which hides most faults. Check with real inputs.",
            stacklevel=1,
        )
