"""The stages of a lowering: export, prepare, compile, check and finish. A fault that is mended starts them again."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import warnings
from typing import Any

import torch

from etnpu._errors import CheckError, InputError
from etnpu._install import install, installed
from etnpu._lower.boundaries import nhwc_positions, with_boundaries
from etnpu._lower.checking import check_lowered
from etnpu._lower.compilation import Compiled, compile_programs
from etnpu._lower.job import Job
from etnpu._lower.mending import Mender, WrongResult
from etnpu._lower.methods import methods_of
from etnpu._lower.prepared import Prepared
from etnpu._lower.reproduction import save_reproduction
from etnpu._lower.result import LoweredModel
from etnpu._lower.settings import Settings
from etnpu._lower.skips import Skips
from etnpu._lower.surroundings import left_as_it_was
from etnpu._lower.targets import find_target
from etnpu._progress import Announce
from etnpu._report.collect import report
from etnpu._report.result import Report
from etnpu._report.summary import not_fully_delegated, nothing_delegated, summarize
from etnpu._verify import advice
from etnpu._verify.eager import Model
from etnpu._verify.result import Verification
from etnpu.exir.backend.faults import retrying
from etnpu.exir.graph.reasons import Cause


def lower_with(settings: Settings, model: Model, inputs: Any, kwargs: Any, announce: Announce) -> LoweredModel:
    with left_as_it_was(), _installed_for(settings), torch.no_grad():
        chip, skips = find_target(settings), Skips.parse(settings.skip_nodes, settings.skip_ops)
        job = Job(settings, chip, skips, methods_of(model, inputs, kwargs, settings, announce), announce)
        nhwc_positions(job)  # A wrong name fails before the work.
        mender = Mender(job)
        try:
            return retrying(functools.partial(_round, job, mender), WrongResult, mender.mend)
        except WrongResult as wrong:
            tried = f"\nThe model was lowered {mender.rounds} times, and is still wrong." * (mender.rounds > 1)
            verification = wrong.finding.verification
            raise _failure(job, wrong.prepared, wrong.report, f"{verification}{tried}", verification) from None


def _round(job: Job, mender: Mender) -> LoweredModel:
    prepared = mender.prepared
    compiled = _compiled(job, prepared, mender)
    verification = _checked(job, prepared, compiled) if job.settings.verify else None
    compiled, verification = _with_shared_weights(job, prepared, compiled, verification)
    final = with_boundaries(
        job, compiled, verification.tolerance if verification and not verification.is_of_twin else None
    )
    return _result(job, prepared, final, verification, mender.done)


def _installed_for(settings: Settings) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    try:
        stack.enter_context(
            installed(**{name: getattr(settings, name, None) for name in inspect.signature(install).parameters})
        )
    except (TypeError, ValueError) as error:
        raise InputError(str(error).replace(" Nothing was changed.", "")) from None
    return stack


def _compiled(job: Job, prepared: Prepared, mender: Mender) -> Compiled:
    compiled = prepared.compiled
    if compiled is None or mender.rounds > 1:
        compiled = compile_programs(
            job, prepared.programs, mender.exiles, share_weights=job.shares_weights and not job.settings.verify
        )
    for exile in compiled.exiles:
        if exile.reason.cause == Cause.CRASH and exile.program:
            save_reproduction(job, exile.program, exile.nodes[:1], "crashes the compiler", {})
    if job.settings.require_full_delegation and not (listing := _report(compiled, prepared)).fully_delegated:
        raise _failure(job, prepared, listing, not_fully_delegated(listing))
    return compiled


def _checked(job: Job, prepared: Prepared, compiled: Compiled) -> Verification:
    finding = check_lowered(job, prepared, compiled)
    if fault := finding.fault:
        save_reproduction(job, fault.program, fault.ops, advice.what_it_does(fault), finding.values)
    if not finding.verification:
        raise WrongResult(finding, prepared, _report(compiled, prepared))
    return finding.verification


def _with_shared_weights(
    job: Job, prepared: Prepared, twin: Compiled, verification: Verification | None
) -> tuple[Compiled, Verification | None]:
    """No desktop runner loads shared weights, so what was checked is a twin without them."""
    if verification is None or not job.shares_weights or not report(twin.edge).delegates:
        return twin, verification
    with_boundaries(job, twin, verification.tolerance)
    shared = compile_programs(job, prepared.programs, twin.exiles, share_weights=True)
    return shared, dataclasses.replace(verification, is_of_twin=True)


def _report(compiled: Compiled, prepared: Prepared) -> Report:
    return dataclasses.replace(report(compiled.edge), quantization=prepared.analyses)


def _result(
    job: Job, prepared: Prepared, final: Compiled, verification: Verification | None, mended: list[str]
) -> LoweredModel:
    listing = _report(final, prepared)
    _warn(job, prepared, listing)
    if verification is None:
        job.announce("Serializing")
    return LoweredModel(
        job.target,
        prepared.precision,
        final.edge,
        final.serialized,
        listing,
        verification,
        (*prepared.notes, *mended),
        prepared.plan,
        next(iter(prepared.quantized.values())) if prepared.quantized and prepared.plan else None,
        "" if mended else prepared.reached,
    )


def _failure(
    job: Job, prepared: Prepared, listing: Report, why: str, verification: Verification | None = None
) -> CheckError:
    _warn(job, prepared, listing)
    return CheckError(f"{why}\n{summarize(listing, job.target, prepared.precision)}", listing, verification)


def _warn(job: Job, prepared: Prepared, listing: Report) -> None:
    nothing = [] if listing.delegates else [nothing_delegated(listing, job.chip.name)]
    if job.settings.estimate and listing.delegates and listing.estimated_cycles is None:
        nothing.append("There is no `estimate`: only HTP's compiler gives one, and not in every QNN version.")
    for text in (*prepared.notes, *job.skips.unmatched(listing), *nothing):
        warnings.warn(text, stacklevel=1)
