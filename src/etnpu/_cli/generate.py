"""`etnpu generate`. The runner works in a child, whose own output would otherwise mix with the text."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from argparse import Namespace
from pathlib import Path

from etnpu._cli.errors import CommandError
from etnpu._cli.lower import say
from etnpu._cli.outcome import Outcome
from etnpu._cli.worker import in_worker, stopped_by_signals
from etnpu._files import check_readable
from etnpu._progress import Announce
from etnpu._report.wording import printable


def generate(options: Namespace) -> None:
    if options.max_new_tokens < 1 or not 0 <= options.temperature < math.inf:
        raise CommandError("--max-new-tokens must be 1 or more, and --temperature 0 or more.")
    check_readable(options.file, "the model")

    def work(announce: Announce) -> Outcome:
        from etnpu._llm.generate import Generation, generate

        announce("Generating")
        wanted = Generation(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Generation)})
        generate(wanted, lambda piece: announce("Generating", piece))
        return Outcome()

    def show(_stage: str, piece: str = "") -> None:
        say(printable(piece), end="")

    with stopped_by_signals(), tempfile.TemporaryDirectory(prefix="etnpu-", ignore_cleanup_errors=True) as folder:
        outcome = in_worker(work, Path(folder), show, verbose=options.verbose)
    if outcome.failure:
        raise outcome.failure
    say("")
