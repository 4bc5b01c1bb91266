"""The stages of a lowering: export, prepare, compile, check and finish. A fault that is mended starts them again."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping

import torch

from etnpu._backends import backend_for
from etnpu._errors import CheckError, InputError
from etnpu._install import install, installed
from etnpu._lower.accuracy import Verdict, confirm, goal_of
from etnpu._lower.advice import by_noise
from etnpu._lower.boundaries import nhwc_positions, with_boundaries
from etnpu._lower.checking import check_lowered
from etnpu._lower.compilation import Compiled, compile_programs
from etnpu._lower.job import Job, Method
from etnpu._lower.mending import Mender, WrongResult
from etnpu._lower.prepared import Prepared
from etnpu._lower.reproduction import save_reproduction
from etnpu._lower.result import LoweredModel
from etnpu._lower.settings import AUTO, Settings
from etnpu._lower.size import refuse_oversized
from etnpu._lower.skips import Skips
from etnpu._lower.surroundings import left_as_it_was
from etnpu._lower.targets import find_target
from etnpu._progress import Announce
from etnpu._report import wording
from etnpu._report.collect import report
from etnpu._report.records import Measured
from etnpu._report.result import Report
from etnpu._report.signatures import linked_by
from etnpu._report.summary import not_fully_delegated, nothing_delegated, summarize
from etnpu._verify import advice
from etnpu._verify.diagnosis import Finding
from etnpu._verify.execution import checking_on
from etnpu._verify.precision import is_quantized
from etnpu._verify.result import Verification
from etnpu.exir import options
from etnpu.exir.backend.estimate import OverBudget
from etnpu.exir.backend.faults import retrying
from etnpu.exir.graph.reasons import Cause

_RUNNERS_SCRATCH = 2**21


def lower_with(settings: Settings, methods: Callable[[], Mapping[str, Method]], announce: Announce) -> LoweredModel:
    with left_as_it_was(), _installed_for(settings), options.changed(probes_examples=False), torch.no_grad():
        chip, skips = find_target(settings), Skips.parse(settings.skip_nodes, settings.skip_ops)
        job = Job(settings, chip, skips, methods(), announce)
        nhwc_positions(job)  # A wrong name fails before the work.
        refuse_oversized(job)
        mender = Mender(job)
        try:
            with checking_on(settings.device, backend_for(chip.name), chip.name):
                return retrying(functools.partial(_round, job, mender), WrongResult, mender.mend)
        except OverBudget as error:
            raise CheckError(str(error)) from None
        except WrongResult as wrong:
            tried = f"\nThe model was lowered {mender.rounds} times, and is still wrong." * (mender.rounds > 1)
            verification = wrong.finding.verification
            raise _failure(f"{verification}{tried}", _result(job, mender, wrong.compiled, verification)) from None


def _round(job: Job, mender: Mender) -> LoweredModel:
    compiled = _compiled(job, mender)
    verdict = _held_to_target(job, mender, compiled)
    finding = _checked(job, mender.prepared, compiled, verdict) if job.settings.verify else None
    verification = finding.verification if finding else None
    if verdict and not verdict.is_met:
        raise _failure(_shortfall(job, mender.prepared, verdict), _result(job, mender, compiled, verification))
    compiled, verification = _with_shared_weights(job, mender.prepared, compiled, verification)
    return _result(job, mender, compiled, verification, verdict).with_samples(finding.passed if finding else ())


def _installed_for(settings: Settings) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    try:
        stack.enter_context(
            installed(**{name: getattr(settings, name, None) for name in inspect.signature(install).parameters})
        )
    except (TypeError, ValueError) as error:
        raise InputError(str(error).replace(" Nothing was changed.", "")) from None
    return stack


def _compiled(job: Job, mender: Mender) -> Compiled:
    compiled, shares = mender.prepared.compiled, job.shares_weights and not job.settings.verify
    if compiled is None or mender.rounds > 1:
        compiled = compile_programs(job, mender.prepared.programs, mender.exiles, share_weights=shares)
    for exile in compiled.exiles:
        if exile.reason.cause == Cause.CRASH and exile.program:
            save_reproduction(job, exile.program, exile.nodes[:1], "crashes the compiler", {})
    if job.settings.require_full_delegation and not (listing := report(compiled.edge)).fully_delegated:
        raise _failure(not_fully_delegated(listing), _result(job, mender, compiled, None))
    return compiled


def _held_to_target(job: Job, mender: Mender, compiled: Compiled) -> Verdict | None:
    if compiled is mender.prepared.compiled:
        return mender.prepared.verdict
    return confirm(job, goal_of(job), compiled) if job.demand.has_target and job.settings.verify else None


def _checked(job: Job, prepared: Prepared, compiled: Compiled, verdict: Verdict | None) -> Finding:
    """Where a metric is not met, the usual tolerance shows whether a fault is the cause."""
    misses_target = verdict is not None and not verdict.is_met
    demand = dataclasses.replace(job.demand, metric=None) if misses_target else job.demand
    tolerance = demand.most_error(is_quantized=any(map(is_quantized, prepared.programs.values())))
    finding = check_lowered(job, prepared, compiled, tolerance)
    if fault := finding.fault:
        save_reproduction(job, fault.program, fault.ops, advice.what_it_does(fault), finding.values)
    if not finding.verification and not (misses_target and finding.verification.cause == "quantization"):
        raise WrongResult(finding, compiled)
    return finding


def _with_shared_weights(
    job: Job, prepared: Prepared, twin: Compiled, verification: Verification | None
) -> tuple[Compiled, Verification | None]:
    """No desktop runner loads shared weights, so what was checked is a twin without them."""
    if verification is None or not job.shares_weights or not report(twin.edge).delegates:
        return twin, verification
    with_boundaries(job, twin, verification.tolerance)
    shared = compile_programs(job, prepared.programs, twin.exiles, share_weights=True)
    return shared, dataclasses.replace(verification, is_of_twin=True)


def _result(
    job: Job, mender: Mender, compiled: Compiled, verification: Verification | None, verdict: Verdict | None = None
) -> LoweredModel:
    prepared = mender.prepared
    final = with_boundaries(
        job, compiled, verification.tolerance if verification and not verification.is_of_twin else None
    )
    if verification is None:
        job.announce("Serializing")
    listing = dataclasses.replace(
        report(final.edge),
        quantization=prepared.analyses,
        linked=linked_by(final.serialized),
        measured=_measured(job, verification),
    )
    _warn(job, prepared, listing)
    return LoweredModel(
        job.target,
        prepared.precision,
        final.edge,
        final.serialized,
        listing,
        verification,
        (*prepared.notes, *mender.done),
        prepared.plan,
        next(iter(prepared.quantized.values())) if prepared.quantized and prepared.plan else None,
        verdict.text if verdict else "",
    )


def _measured(job: Job, verification: Verification | None) -> tuple[Measured, ...]:
    times, device = verification.milliseconds if verification else {}, job.settings.device
    return tuple(Measured(method, device.serial, each) for method, each in times.items() if device)


def _shortfall(job: Job, prepared: Prepared, verdict: Verdict) -> str:
    has_searched = job.settings.scheme == AUTO
    start = (
        f"No mix on {job.chip.name} meets the target. This is the most accurate."
        if has_searched
        else "The result misses its target."
    )
    ways = [by_noise(each, job.chip, has_searched=has_searched) for each in prepared.analyses]
    return "\n".join([f"{start} {verdict.text}", *ways])


def _failure(why: str, result: LoweredModel) -> CheckError:
    brief = dataclasses.replace(result.report, methods=(), linked=None)
    return CheckError(f"{why}\n{summarize(brief, result.target, result.precision)}", result)


def _warn(job: Job, prepared: Prepared, listing: Report) -> None:
    nothing = [] if listing.delegates else [nothing_delegated(listing, job.chip.name)]
    if job.settings.estimate and listing.delegates and listing.estimated_cycles is None:
        nothing.append("There is no `estimate`: plain TOSA has none, and neither has every QNN version.")
    if (listing.scratch_bytes or 0) > _RUNNERS_SCRATCH and job.settings.max_scratch_bytes is None:
        nothing.append(
            f"The NPU needs {wording.size(listing.scratch_bytes)} of scratch, and Arm's example runner gives it "
            f"{wording.size(_RUNNERS_SCRATCH)}. Set `max_scratch_bytes` to what your board has."
        )
    if job.shares_weights and (repeats := wording.repeats(listing.delegates)):
        nothing.append(f"{repeats} Only the delegates at the same place in each method share theirs.")
    for text in (*prepared.notes, *job.skips.unmatched(listing), *nothing):
        warnings.warn(text, stacklevel=1)
