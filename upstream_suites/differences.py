"""Compares a suite's results on stock and with etnpu."""

from __future__ import annotations

import collections
import re
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from upstream_suites.journal import SIDES, Journal, Result

EXPECTED = Path(__file__).with_name("expected.toml")


@dataclass(frozen=True)
class Expected:
    """Tests that assert stock's abort, its limits or its exact graph, and the error that they give with etnpu."""

    tests: list[str]
    error: str
    reason: str

    def covers(self, test: str, errors: list[str]) -> bool:
        named = any(fnmatchcase(test, pattern.replace("[", "[[]")) for pattern in self.tests)
        return named and all(re.match(self.error, error) for error in errors)


def load_expected(suite: str) -> list[Expected]:
    return [Expected(**entry) for entry in tomllib.loads(EXPECTED.read_text()).get(suite, [])]


def new_errors(stock: Result, ours: Result) -> list[str]:
    """What fails with etnpu and not on stock. A test that fails on stock still counts for its other subtests."""
    if stock.outcome in ("skipped", "crashed", "timed out"):
        return []
    if ours.outcome == "skipped":
        return ["skipped"] if stock.outcome == "passed" else []
    if ours.outcome in ("crashed", "timed out"):
        return list(ours.failures.values())
    reached = {f"subtest {n + 1}" for n in range(stock.subtests)} | {""}
    errors = {part: error for part, error in ours.failures.items() if part not in stock.failures}
    if stock.failures:
        return [error for part, error in errors.items() if part in reached]
    return list(errors.values())


def regressions(results: Path, suite: str) -> dict[str, list[str]]:
    stock, ours = (Journal(results, suite, side).read() for side in SIDES)
    return {test: errors for test in stock if test in ours and (errors := new_errors(stock[test], ours[test]))}


def summarize(results: Path, suite: str, expected: list[Expected]) -> tuple[list[str], int]:
    """The lines of the summary, and the number of differences that nothing explains."""
    journals = [Journal(results, suite, side) for side in SIDES]
    stock, ours = (journal.read() for journal in journals)
    total = max(len(journal.tests()) for journal in journals)
    lines = [f"{suite}: {total} tests", *(f"  {side}: {_tally(ran, total)}" for side, ran in zip(SIDES, (stock, ours)))]
    lines += [
        f"  fixed       {test}"
        for test, result in ours.items()
        if result.outcome == "passed" and test in stock and stock[test].failures
    ]
    unexpected = 0
    for test, result in ours.items():
        if result.failures and (test not in stock or stock[test].outcome == "timed out"):
            unexpected += 1
            lines.append(f"  UNDECIDED   {test}: {result.outcome} with etnpu, and stock has no result")
    for test, errors in regressions(results, suite).items():
        if reason := next((entry.reason for entry in expected if entry.covers(test, errors)), None):
            lines.append(f"  expected    {test}: {reason}")
        else:
            unexpected += 1
            lines.append(f"  UNEXPECTED  {test}: {errors[0]}\n              {journals[1].log(test)}")
    return lines, unexpected


def _tally(results: dict[str, Result], total: int) -> str:
    counts = collections.Counter(result.outcome for result in results.values())
    counts["not run"] = total - len(results)
    seconds = sum(result.cpu_seconds for result in results.values())
    return ", ".join([*(f"{count} {outcome}" for outcome, count in counts.items() if count), f"{seconds:.0f} CPU s"])
