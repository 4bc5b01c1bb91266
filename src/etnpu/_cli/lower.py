"""`etnpu lower`, outside the worker: checks what is quick to check, and puts the results in place."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from etnpu._backends import check_tools
from etnpu._cli.errors import CommandError
from etnpu._cli.flags import with_flags
from etnpu._cli.outcome import Outcome
from etnpu._cli.worker import in_worker, stopped_by_signals
from etnpu._device import Device
from etnpu._files import check_readable, check_writable, replacing
from etnpu._lower.settings import Settings
from etnpu._progress import Announce, shown_stages
from etnpu._quantize.plan import Plan


def lower(options: Namespace) -> None:
    given = {name: value for name in Settings.names() if (value := getattr(options, name, None)) is not None}
    if (options.device is None) != (options.device_build is None):
        raise CommandError("--device and --device-build go together: a serial, and ExecuTorch's build for Android.")
    given |= {"device": options.device and Device(options.device, options.device_build)}
    settings = Settings(**given, etrecord=options.save_etrecord is not None)
    if Path(options.output).suffix.lower() == ".bpte" and not settings.verify:
        raise CommandError("A .bpte holds the checked samples, so it cannot be made with --no-verify.")
    if options.save_plan is not None and not settings.quantizes:
        raise CommandError("--save-plan has no effect without --quantize.")
    check_tools(settings.soc)
    _check_files(options)
    if options.plan is not None:
        Plan.load(options.plan)
    with stopped_by_signals(), tempfile.TemporaryDirectory(prefix="etnpu-", ignore_cleanup_errors=True) as folder:
        with shown_stages(verbose=settings.verbose) as show:
            work = partial(_work, options, settings, Path(folder))
            outcome = in_worker(work, Path(folder), show, verbose=settings.verbose)
        for warning in outcome.warnings:
            print(f"etnpu: warning: {with_flags(warning)}", file=sys.stderr)
        if outcome.summary:
            say(with_flags(outcome.summary))
        for result, path in outcome.files:
            _deliver(result, path)
        if outcome.failure:
            raise outcome.failure


def _work(options: Namespace, settings: Settings, folder: Path, announce: Announce) -> Outcome:
    announce("Loading PyTorch and ExecuTorch")
    from etnpu._cli.work import work

    return work(options, settings, folder, announce)


def _check_files(options: Namespace) -> None:
    if options.report is not None and Path(options.report).suffix.lower() not in (".json", ".html", ".htm"):
        raise CommandError(f"--report takes a .json or .html file, and '{options.report}' is neither.")
    samples = _given({"the calibration data": options.calibration, "the evaluation data": options.evaluation})
    if options.context is None:
        _refuse_a_checkpoint(options)
    elif options.shapes or os.path.isfile(options.model):
        raise CommandError(
            "--context is for a language model's folder or name. For a .pt2, --shapes gives the lengths."
        )
    read = {"the model": options.model} if options.context is None else {}
    read |= {role: path for role, path in samples.items() if not os.path.isdir(path)}
    read |= _given({"the plan": options.plan})
    written = _given({"the output": options.output, "the report": options.report, "the saved plan": options.save_plan})
    written |= _given({"the ETRecord": options.save_etrecord})
    for role, path in read.items():
        check_readable(path, role)
    for (role, path), (later_role, later) in itertools.combinations((read | written).items(), 2):
        if later_role in written and os.path.realpath(path) == os.path.realpath(later):
            raise CommandError(f"{later} is both {role} and {later_role}. Choose another name.")
    for path in written.values():
        with _writing(path):
            check_writable(path)


def _refuse_a_checkpoint(options: Namespace) -> None:
    model = Path(options.model)
    is_a_name = re.fullmatch(r"[\w.-]+/[\w.-]+", options.model) and not model.parent.exists() and model.suffix != ".pt2"
    if is_a_name or os.path.exists(model / "config.json") or options.step or options.tokenizer:
        raise CommandError("A language model needs --context, the most tokens of a prompt and its answer together.")


def _given(paths: dict[str, str | None]) -> dict[str, str]:
    return {role: path for role, path in paths.items() if path is not None}


def _deliver(result: Path, path: str) -> None:
    with _writing(path), replacing(path) as draft, result.open("rb") as source, draft.open("wb") as target:
        shutil.copyfileobj(source, target)
    say(f"Wrote {path} ({result.stat().st_size:,} bytes)")


def say(text: str, end: str = "\n") -> None:
    """A lowering is not lost to a reader that has gone, as in `| head -1`, or to a name that cannot be shown."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)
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
