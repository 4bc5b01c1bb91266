"""Runs the lowering in a child process.

Vendor compilers write to the file descriptors directly, do not return to Python for Ctrl-C, and sometimes crash.
Only a parent process can keep their logs off the screen, stop them at once, and outlive them to say what happened.
"""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from etnpu._cli.errors import CommandError, Exit, brief
from etnpu._cli.job import Announce, Outcome
from etnpu._cli.progress import shown_stages

Work = Callable[[Namespace, Path, Announce], Outcome]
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


def in_worker(work: Work, options: Namespace, folder: Path) -> Outcome:
    """Runs `work`, whose temporary files all go in `folder`. Raises CommandError however it fails."""
    context = multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(work, options, folder, sender))
    process.start()
    try:
        sender.close()
        stage = "Starting"
        with shown_stages(verbose=options.verbose) as show:
            while isinstance(message := _receive(receiver), tuple):
                stage = message[0]
                show(*message)
            if isinstance(message, Outcome):
                return message
            if isinstance(message, CommandError):
                raise message
            process.join()
            raise _failure(stage, message, process.exitcode or 0, options.verbose)
    finally:
        process.kill()
        process.join()
        receiver.close()


def _receive(receiver: Connection) -> object:
    try:
        return receiver.recv()
    except (EOFError, OSError):
        return None


def _failure(stage: str, error: object, exit_code: int, verbose: bool) -> CommandError:
    during = f"while {stage[0].lower()}{stage[1:]}"
    logs = "" if verbose else " Add -v to see the logs."
    if error is not None:
        return CommandError(f"Failed {during}: {str(error).rstrip('.')}.{logs}", Exit.FAILED)
    if exit_code == -9:
        return CommandError(f"Killed (SIGKILL) {during}, most likely for lack of memory.", Exit.FAILED)
    how = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
    way_out = "If one op is the cause, --skip-op leaves it on the CPU."
    return CommandError(f"Native code crashed ({how}) {during}.{logs} {way_out}", Exit.FAILED)


def _serve(work: Work, options: Namespace, folder: Path, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    # Standard output is kept for the summary.
    log = 2 if options.verbose else os.open(os.devnull, os.O_WRONLY)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    faulthandler.enable(sys.stderr)
    try:
        sender.send(work(options, folder, lambda *stage: sender.send(stage)))
    except CommandError as error:
        sender.send(error)
    except BaseException as error:  # Vela calls sys.exit().
        traceback.print_exc()
        sender.send(brief(error))
    os._exit(0)
