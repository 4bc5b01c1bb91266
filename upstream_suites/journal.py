"""The results of one suite on one side: a line of JSON for each test, appended as it ends, so a run can resume."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

SIDES = ("stock", "etnpu")


@dataclass(frozen=True)
class Result:
    test: str
    outcome: str  # passed, failed, skipped, crashed or timed out
    failures: dict[str, str] = field(default_factory=dict)  # the error of each failed subtest; "" is the test itself
    subtests: int = 0
    cpu_seconds: float = 0.0


class Journal:
    def __init__(self, results: Path, suite: str, side: str) -> None:
        self.folder = results / suite / side
        self._results = self.folder / "results.jsonl"
        self._tests = self.folder / "tests.txt"

    def read(self) -> dict[str, Result]:
        """The latest result of each test."""
        results = {}
        for line in _lines(self._results):
            with contextlib.suppress(json.JSONDecodeError):  # A line that was cut short: its test runs again.
                result = Result(**json.loads(line))
                results[result.test] = result
        return results

    def append(self, result: Result) -> None:
        with self._results.open("a") as file:
            file.write("\n" + json.dumps(asdict(result)))  # The newline comes first, to end a line that was cut short.

    def tests(self) -> list[str]:
        """Every test of the suite, whether it has run or not."""
        return _lines(self._tests)

    def start(self, tests: list[str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._tests.write_text("\n".join(tests))

    def log(self, test: str) -> Path:
        return self.folder / f"{test.replace('::', '.').replace('/', '_')}.log"


def _lines(path: Path) -> list[str]:
    return path.read_text().splitlines() if path.exists() else []
