"""Shows the stages of a lowering on standard error."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from etnpu.exir.backend import output

# Starts a stage, or with a second argument, says how far the stage has come.
Announce = Callable[..., None]


@contextlib.contextmanager
def shown_stages(*, verbose: bool) -> Iterator[Announce]:
    """A live list on a terminal, plain lines among the logs with `verbose`, and otherwise nothing."""
    if verbose or not getattr(sys.stderr, "isatty", bool)():

        def log(stage: str, detail: str = "") -> None:
            if verbose and not detail:
                output.show(f"etnpu: {stage}\n")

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
        return open(os.dup(sys.stderr.fileno()), "w", encoding=sys.stderr.encoding, errors="replace")
    except io.UnsupportedOperation:
        return contextlib.nullcontext(sys.stderr)
