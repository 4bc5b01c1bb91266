"""Runs the lowering in a child process.

Native code does not return to Python for Ctrl-C, and the system may kill a process that runs out of memory.
Only a parent process can stop it at once, and outlive it to say what happened.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from etnpu._cli.errors import CommandError, Exit
from etnpu._cli.outcome import Outcome
from etnpu._errors import CompilerCrashError, InputError, brief, is_lack_of_memory
from etnpu._progress import Announce
from etnpu.exir.backend.apart import Crash, Tell, in_child
from etnpu.exir.backend.output import send_all_to

_STOPS = [signal.Signals[name] for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def stopped_by_signals() -> Iterator[None]:
    """Makes a kill unwind the stack as Ctrl-C does, so that no worker or temporary file is left."""

    def stop(number: int, _frame: object) -> NoReturn:
        raise CommandError(f"Stopped by {signal.Signals(number).name}.", 128 + number)

    # One that is ignored, as under nohup, stays so.
    taken = [number for number in _STOPS if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def in_worker(work: Callable[[Announce], Outcome], folder: Path, show: Announce, *, verbose: bool) -> Outcome:
    """Runs `work`, whose temporary files all go in `folder`. Raises CommandError however it fails."""
    during = "while starting"
    logs = "" if verbose else " Add -v to see the logs."

    def listen(stage: tuple[str, ...]) -> None:
        nonlocal during
        during = f"while {stage[0][0].lower()}{stage[0][1:]}"
        show(*stage)

    try:
        outcome = in_child(lambda tell: _serve(work, tell, folder, verbose), listen)
    except MemoryError:
        raise CommandError(f"Killed (SIGKILL) {during}, most likely for lack of memory.", Exit.FAILED) from None
    except Crash as crash:
        raise CommandError(f"Native code crashed ({crash}) {during}.{logs}", Exit.FAILED) from None
    if isinstance(outcome, str):
        raise CommandError(f"Failed {during}: {outcome.rstrip('.')}.{logs}", Exit.FAILED)
    return outcome


def _serve(work: Callable[[Announce], Outcome], tell: Tell, folder: Path, verbose: bool) -> Outcome | str:
    """An unforeseen error comes back as text, since reading its class could import torch."""
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    # Standard output is kept for the summary.
    send_all_to(2 if verbose else os.open(os.devnull, os.O_WRONLY))
    faulthandler.enable(2)
    try:
        return work(lambda *stage: tell(stage))
    except InputError as error:
        return Outcome(failure=CommandError(str(error)))
    except CompilerCrashError as error:
        return Outcome(failure=CommandError(str(error), Exit.FAILED))
    except Exception as error:
        traceback.print_exc()
        return "there is not enough memory" if is_lack_of_memory(error) else brief(error)
