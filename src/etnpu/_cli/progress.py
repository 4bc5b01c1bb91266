"""Shows the stages of a lowering on standard error."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from etnpu._cli.job import Announce


@contextlib.contextmanager
def shown_stages(*, verbose: bool) -> Iterator[Announce]:
    """A live list on a terminal, plain lines among the logs with `verbose`, and otherwise nothing."""
    if verbose or not sys.stderr.isatty():

        def log(stage: str, detail: str = "") -> None:
            if verbose and not detail:
                print(f"etnpu: {stage}", file=sys.stderr, flush=True)

        yield log
        return

    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn("line"), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as progress:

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
