"""Failures that the command reports in a few lines, and its exit codes."""

from __future__ import annotations

import difflib
import enum
from collections.abc import Iterable

_LONGEST_DETAIL = 600


class Exit(enum.IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    CHECK_FAILED = 3
    INTERRUPTED = 130


class CommandError(Exception):
    def __init__(self, message: str, code: int = Exit.BAD_INPUT) -> None:
        super().__init__(message, code)
        self.message, self.code = message, code


def brief(error: BaseException) -> str:
    """The start of an error's own text, without the wrappers that pass managers put around it."""
    while error.__cause__ is not None and "An error occurred when running" in str(error):
        error = error.__cause__
    text = str(error).partition("Traceback (most recent")[0].partition("While executing %")[0]
    text = " ".join(text.split()) or type(error).__name__
    return text if len(text) <= _LONGEST_DETAIL else text[:_LONGEST_DETAIL] + "..."


def suggestion(name: str, known: Iterable[str]) -> str:
    by_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_case, n=1, cutoff=0.75)
    return f" Did you mean {by_case[close[0]]}?" if close else ""
