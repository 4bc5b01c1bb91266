"""A pytest plugin that collects once and runs each test in a fork.

Imports cost several tests' time, so they are shared. A crash in the vendor's compiler is then one result, and no
test's result depends on which ran before it, so a resumed run gives what a whole one would.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from upstream_suites.journal import Journal, Result


def name_of(item: pytest.Item) -> str:
    """With its file, unless the whole suite is one."""
    name = item.nodeid.partition("::")[2]
    return f"{item.path.stem}::{name}" if any(Path(each).is_dir() for each in item.config.args) else name


class Outcome:
    """Gathers the reports of one test and its subtests."""

    def __init__(self, test: str) -> None:
        self.test = test
        self.failures: dict[str, str] = {}
        self.subtests = 0
        self.skipped = False
        self.hidden = self.cause = ""

    def pytest_runtest_makereport(self, call: pytest.CallInfo) -> None:
        """`pytest.raises` hides the error that was not the one it wanted, which is the one that says what happened."""
        error = call.excinfo and call.excinfo.value
        hidden = error.__context__ if error and error.__suppress_context__ and not error.__cause__ else None
        self.hidden = f"{type(hidden).__name__}: {hidden}, then " if hidden else ""
        cause = error and error.__cause__  # The cross-backend suite raises the same error for every cause.
        self.cause = f" From {type(cause).__name__}: {cause}" if cause else ""
        if hidden:
            error.__suppress_context__ = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_subtest = hasattr(report, "context")
        self.subtests += is_subtest
        self.skipped |= report.skipped and not is_subtest
        if report.failed:
            print(report.longreprtext, flush=True)
            crash = getattr(report.longrepr, "reprcrash", None)
            message = " ".join((self.hidden + (crash.message if crash else report.longreprtext) + self.cause).split())
            self.failures.setdefault(f"subtest {self.subtests}" if is_subtest else "", message[:300])

    def result(self) -> Result:
        outcome = "failed" if self.failures else "skipped" if self.skipped else "passed"
        return Result(self.test, outcome, self.failures, self.subtests)


@dataclasses.dataclass(eq=False)
class ForkEachTest:
    journal: Journal
    select: Callable[[list[str]], list[str]]  # the tests to run, in order
    timeout: float
    before_all: Callable[[pytest.Item], None] = lambda item: None
    before_each: Callable[[str], None] = lambda test: None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext, file=sys.stderr)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed or not session.items:
            raise session.Failed("the suite could not be collected")
        by_name = {name_of(item): item for item in session.items}
        self.journal.start(list(by_name))
        items = [by_name[test] for test in self.select(list(by_name))]
        if items:
            self.before_all(items[0])
        gc.freeze()  # A fork's collections would otherwise walk, and so copy, everything that was imported.
        for count, item in enumerate(items, 1):
            test = name_of(item)
            result = run_in_fork(test, functools.partial(self._run, item), self.journal.log(test), self.timeout)
            self.journal.append(result)
            print(f"{count}/{len(items)} {result.outcome:9} {result.test}", flush=True)
        return True

    def _run(self, item: pytest.Item) -> Result:
        outcome = Outcome(name_of(item))
        item.config.pluginmanager.register(outcome)
        self.before_each(outcome.test)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return outcome.result()


def run_in_fork(test: str, work: Callable[[], Result], log: Path, timeout: float) -> Result:
    """What `work` returns in a fork whose output goes to `log`, or else the outcome "crashed" or "timed out"."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(work, log, sender))
    start = _children_seconds()
    child.start()
    sender.close()
    result, answered = None, False
    try:
        with receiver, contextlib.suppress(EOFError):
            answered = receiver.poll(timeout)
            result = receiver.recv() if answered else None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # the test, and any runner that it started
        child.kill()
        child.join()
    if result is None:
        cause = f"exit code {child.exitcode}" if answered else f"no result in {timeout:g} s"
        result = Result(test, "crashed" if answered else "timed out", {"": cause})
    return dataclasses.replace(result, cpu_seconds=round(_children_seconds() - start, 2))


def _child(work: Callable[[], Result], log: Path, sender: Connection) -> None:
    os.setpgid(0, 0)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    result = work()
    sys.stdout.flush()
    sender.send(result)


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system
