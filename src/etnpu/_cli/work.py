"""`etnpu lower`, inside the worker: reads the model, calls `etnpu.lower`'s pipeline and writes the results."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from etnpu._cli.errors import CommandError, Exit
from etnpu._cli.model_file import load_model
from etnpu._cli.outcome import Outcome
from etnpu._cli.shapes import examples_for
from etnpu._errors import CheckError
from etnpu._llm.entry import Request, lower_language_model
from etnpu._lower.methods import methods_of
from etnpu._lower.pipeline import lower_with
from etnpu._lower.result import LoweredModel
from etnpu._lower.settings import Settings
from etnpu._lower.surroundings import our_warnings
from etnpu._progress import Announce
from etnpu._report.result import Report

_HINT = "--report FILE.html gives each CPU op's source line and reason, and what to do about it."


def work(options: Namespace, settings: Settings, folder: Path, announce: Announce) -> Outcome:
    """Writes its results in `folder`, for the command to put in place."""
    outcome = Outcome()
    report: Report | None
    with our_warnings(settings.verbose) as warnings:
        try:
            result = _lowered(options, settings, announce)
        except CheckError as error:
            report = error.report
            outcome.failure = CommandError(f"{error}\n{options.output} was not written.", Exit.CHECK_FAILED)
        else:
            report = result.report
            outcome.summary = str(result) if options.report or report.fully_delegated else f"{result}\n{_HINT}"
            if options.save_plan and result.plan:
                result.plan.save(path := folder / "plan.json")
                outcome.files.append((path, options.save_plan))
            if options.save_etrecord:
                result.save_etrecord(path := folder / "etrecord.bin")
                outcome.files.append((path, options.save_etrecord))
            result.save(path := folder / f"lowered{Path(options.output).suffix}")
            outcome.files.append((path, options.output))
    if options.report and report:
        report.save(path := folder / f"report{Path(options.report).suffix}")
        outcome.files.insert(0, (path, options.report))  # The .pte comes last, once nothing else can fail.
    outcome.warnings = list(map(str, warnings))
    return outcome


def _lowered(options: Namespace, settings: Settings, announce: Announce) -> LoweredModel:
    if options.context is not None:
        own = {name: getattr(options, name) for name in ("model", "context", "step", "tokenizer")}
        return lower_language_model(Request(**vars(settings), **own), announce)
    announce("Reading the model")
    model = load_model(options.model)
    inputs = options.shapes and examples_for(model, options.shapes)
    return lower_with(settings, lambda: methods_of(model, inputs, None, settings, announce), announce)
