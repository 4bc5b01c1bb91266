"""Shows the stages of a lowering on standard error."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from typing import TextIO, TypeVar

# Starts a stage, or with a second argument, says how far the stage has come.
Announce = Callable[..., None]

_QUIET_SECONDS = 20  # A run that is shorter says nothing to a log.
_Item = TypeVar("_Item")


def counted(items: Collection[_Item], announce: Announce, stage: str, what: str) -> Iterator[_Item]:
    """Says which item it is at, as in `what 3 of 8`, and how long the rest will take."""
    start = time.monotonic()
    for done, item in enumerate(items):
        left = round((time.monotonic() - start) / done * (len(items) - done)) if done else 0
        announce(stage, f"{what} {done + 1:,} of {len(items):,}" + f", {timedelta(seconds=left)} left" * bool(left))
        yield item


@contextlib.contextmanager
def shown_stages(*, verbose: bool) -> Iterator[Announce]:
    """A live list on a terminal, and otherwise a line for each stage of a long run, or with `verbose`, of any run."""
    if verbose or not getattr(sys.stderr, "isatty", bool)():
        start = time.monotonic()

        def log(stage: str, detail: str = "") -> None:
            if not detail and (verbose or time.monotonic() - start > _QUIET_SECONDS):
                screen.write(f"etnpu: {timedelta(seconds=round(time.monotonic() - start))} {stage}\n")

        with _own_stderr() as screen:
            yield log
        return

    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn("line"), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with (
        _own_stderr() as screen,
        Progress(
            *columns, console=Console(file=screen), refresh_per_second=4, redirect_stdout=False, redirect_stderr=False
        ) as progress,
    ):

        def finish() -> None:
            for task in progress.task_ids[-1:]:
                progress.update(task, completed=1)

        def show(stage: str, detail: str = "") -> None:
            if detail:
                progress.update(progress.task_ids[-1], description=f"{stage}: {detail}")
            else:
                finish()
                progress.add_task(stage, total=1)

        try:
            yield show
        finally:
            finish()


def _own_stderr() -> contextlib.AbstractContextManager[TextIO]:
    """One that still leads to the terminal while this thread's output is diverted."""
    try:
        return open(os.dup(sys.stderr.fileno()), "w", buffering=1, encoding=sys.stderr.encoding, errors="replace")
    except (io.UnsupportedOperation, AttributeError):
        return contextlib.nullcontext(sys.stderr or io.StringIO())
