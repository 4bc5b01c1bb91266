"""`etnpu lower`, outside the worker: checks what is quick to check, and puts the results in place."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from etnpu._cli.errors import CommandError, Exit
from etnpu._cli.job import Announce, Outcome
from etnpu._cli.targets import check_tools
from etnpu._cli.worker import in_worker, stopped_by_signals
from etnpu._files import check_writable, replacing


def lower(options: Namespace) -> None:
    _check_options(options)
    check_tools(options.soc)
    _check_files(options)
    with stopped_by_signals(), tempfile.TemporaryDirectory(prefix="etnpu-", ignore_cleanup_errors=True) as folder:
        outcome = in_worker(_work, options, Path(folder))
        for warning in outcome.warnings:
            print(f"etnpu: warning: {warning}", file=sys.stderr)
        _say(outcome.summary)
        if outcome.report:
            _deliver(outcome.report, options.report)
        if outcome.pte is None:
            raise CommandError(f"{outcome.failure}\n{options.output} was not written.", Exit.CHECK_FAILED)
        _deliver(outcome.pte, options.output)


def _work(options: Namespace, folder: Path, announce: Announce) -> Outcome:
    announce("Loading PyTorch and ExecuTorch")
    from etnpu._cli.pipeline import run_pipeline

    return run_pipeline(options, folder, announce)


def _check_options(options: Namespace) -> None:
    if options.quantize is not None and options.calibration is None:
        raise CommandError("--quantize needs --calibration FILE, with real inputs from which to learn value ranges.")
    if options.calibration is not None and options.quantize is None and not options.verify:
        raise CommandError("--calibration has no effect without --quantize or --verify.")
    if options.tolerance is not None and not options.verify:
        raise CommandError("--tolerance has no effect without --verify.")
    if options.report is not None and Path(options.report).suffix.lower() not in (".json", ".html", ".htm"):
        raise CommandError(f"--report takes a .json or .html file, and '{options.report}' is neither.")


def _check_files(options: Namespace) -> None:
    read = _given({"the model": options.model, "the calibration data": options.calibration})
    written = _given({"the output": options.output, "the report": options.report})
    for role, path in read.items():
        try:
            with open(path, "rb") as file:
                if not file.seekable():
                    raise CommandError(f"Cannot read {role} {path}: it must be a file, not a pipe.")
                if not file.read(1):
                    raise CommandError(f"Cannot read {role} {path}: the file is empty.")
        except OSError as error:
            raise CommandError(f"Cannot read {role} {path}: {error.strerror}.") from None
    for (role, path), (later_role, later) in itertools.combinations((read | written).items(), 2):
        if later_role in written and os.path.realpath(path) == os.path.realpath(later):
            raise CommandError(f"{later} is both {role} and {later_role}. Choose another name.")
    for path in written.values():
        with _writing(path):
            check_writable(path)


def _given(paths: dict[str, str | None]) -> dict[str, str]:
    return {role: path for role, path in paths.items() if path is not None}


def _deliver(result: Path, path: str) -> None:
    with _writing(path), replacing(path) as draft, result.open("rb") as source, draft.open("wb") as target:
        shutil.copyfileobj(source, target)
    _say(f"Wrote {path} ({result.stat().st_size:,} bytes)")


def _say(text: str) -> None:
    """A lowering is not lost to a reader that has gone, as in `| head -1`, or to a name that cannot be shown."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


@contextlib.contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        why = "its folder does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise CommandError(f"Cannot write {path}: {why}.") from None
