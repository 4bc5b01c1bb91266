"""`etnpu.lower`: export, prepare, compile and check, and while a check finds a cause that can be removed, again."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from etnpu._errors import CheckError, CompilerCrashError
from etnpu._install import install, installed
from etnpu._lower.boundaries import nhwc_positions, with_boundaries
from etnpu._lower.checking import check_lowered
from etnpu._lower.compilation import Compiled, compile_programs
from etnpu._lower.job import Job
from etnpu._lower.mending import Mender
from etnpu._lower.methods import methods_of
from etnpu._lower.preparation import prepare
from etnpu._lower.prepared import Prepared
from etnpu._lower.result import LoweredModel
from etnpu._lower.settings import Settings
from etnpu._lower.skips import Skips
from etnpu._lower.surroundings import left_as_it_was, our_warnings_only, quiet
from etnpu._lower.targets import find_target
from etnpu._progress import Announce, shown_stages
from etnpu._report.collect import report
from etnpu._report.result import Report
from etnpu._report.summary import not_fully_delegated, nothing_delegated, summarize
from etnpu._verify.eager import Model
from etnpu._verify.result import Verification
from etnpu.exir.speed.scope import turn

MAX_ROUNDS = 8
_HOW_TO_FIND_A_CRASH = "With `verify=True`, the op at fault is found and left on the CPU."


def lower(
    model: Model,
    inputs: tuple | Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    soc: str,
    **options: Any,
) -> LoweredModel:
    """Lowers a module or an exported program for an NPU, runs the result on the desktop, and mends what is wrong.

    `inputs` and `kwargs` are the arguments of one call. A dict of tuples makes one method of each.
    `quantize="16a8w"` needs `calibration`, which like `evaluation` is any iterable of samples, or a file of them.
    docs/lower.md has all options. Raises `InputError` for what it cannot use, and `CheckError` for a wrong result.
    """
    settings = Settings.of(soc=soc, **options)
    with turn(), our_warnings_only(settings.verbose), shown_stages(verbose=settings.verbose) as announce:  # noqa: SIM117
        with quiet(settings.verbose):
            return lower_with(settings, model, inputs, kwargs, announce)


def lower_with(settings: Settings, model: Model, inputs: Any, kwargs: Any, announce: Announce) -> LoweredModel:
    for_install = {name: getattr(settings, name, None) for name in inspect.signature(install).parameters}
    with left_as_it_was(), installed(**for_install), torch.no_grad():
        chip, skips = find_target(settings), Skips.parse(settings.skip_nodes, settings.skip_ops)
        return _lower(Job(settings, chip, skips, methods_of(model, inputs, kwargs, settings, announce), announce))


def _lower(job: Job) -> LoweredModel:
    mender, settings = Mender(job), job.settings
    shares = settings.share_weights and job.chip.shares_weights and len(job.methods) > 1
    nhwc_positions(job)  # A wrong name fails before the work.
    prepared = prepare(job, programs := mender.programs)
    for rounds_left in reversed(range(MAX_ROUNDS)):
        if mender.programs is not programs:
            prepared = prepare(job, programs := mender.programs)
        compiled = None if mender.left_on_cpu else prepared.compiled
        compiled = compiled or compile_programs(
            job, prepared.programs, mender.left_on_cpu, share_weights=shares and not settings.verify
        )
        listing = _report(compiled, prepared)
        if settings.require_full_delegation and not listing.fully_delegated:
            raise _failure(job, prepared, mender, listing, not_fully_delegated(listing))
        if not settings.verify:
            return _result(job, prepared, mender, compiled, listing, None)
        finding = check_lowered(job, prepared, compiled)
        if finding.verification and shares and listing.delegates:
            with_boundaries(job, compiled, finding.verification.tolerance)  # Only the twin can be run to check them.
            compiled = compile_programs(job, prepared.programs, mender.left_on_cpu, share_weights=True)
            of_twin = dataclasses.replace(finding.verification, is_of_twin=True)
            return _result(job, prepared, mender, compiled, _report(compiled, prepared), of_twin)
        if finding.verification:
            return _result(job, prepared, mender, compiled, listing, finding.verification)
        mender.keep_evidence(finding)
        if not (settings.mend and rounds_left and mender.mend(finding)):
            break
    tried = f"\nThe model was lowered {MAX_ROUNDS - rounds_left} times, and is still wrong." * bool(mender.done)
    raise _failure(job, prepared, mender, listing, f"{finding.verification}{tried}", finding.verification)


def _report(compiled: Compiled, prepared: Prepared) -> Report:
    return dataclasses.replace(report(compiled.edge), quantization=prepared.analyses)


def _result(
    job: Job, prepared: Prepared, mender: Mender, compiled: Compiled, listing: Report, verification: Verification | None
) -> LoweredModel:
    if compiled.crash:
        raise CompilerCrashError(
            f"Native code crashed ({compiled.crash}) while compiling for {job.chip.name}. "
            + ("It did not with `share_weights=False`." if verification else _HOW_TO_FIND_A_CRASH)
        )
    tolerance = verification.tolerance if verification and not verification.is_of_twin else None
    final = with_boundaries(job, compiled, tolerance)
    listing = listing if final is compiled else _report(final, prepared)
    _warn(job, prepared, mender, listing)
    if verification is None:
        job.announce("Serializing")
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
        prepared.reached if compiled is prepared.compiled else "",
    )


def _failure(
    job: Job, prepared: Prepared, mender: Mender, listing: Report, why: str, verification: Verification | None = None
) -> CheckError:
    _warn(job, prepared, mender, listing)
    return CheckError(f"{why}\n{summarize(listing, job.target, prepared.precision)}", listing, verification)


def _warn(job: Job, prepared: Prepared, mender: Mender, listing: Report) -> None:
    nothing = [] if listing.delegates else [nothing_delegated(listing, job.chip.name)]
    if job.settings.estimate and listing.delegates and listing.estimated_cycles is None:
        nothing.append("There is no `estimate`: only HTP's compiler gives one, and not in every QNN version.")
    for text in (*prepared.notes, *mender.done, *job.skips.unmatched(listing), *nothing):
        warnings.warn(text, stacklevel=1)
