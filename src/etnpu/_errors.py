"""The errors that say their own way out, and helpers for their texts. Needs no torch.

A text names an option of `etnpu.lower` in backticks, which the command line turns into its flag.
"""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from etnpu._lower.result import LoweredModel
    from etnpu._report.result import Report
    from etnpu._verify.result import Verification

_LONGEST_DETAIL = 600


class InputError(ValueError):
    """An option, a file or a sample cannot be used."""


class CheckError(RuntimeError):
    """The lowered program is wrong and could not be mended, or is not fully delegated as was required.

    `result` is what `etnpu.lower` would have returned, for a caller who accepts it.
    """

    def __init__(self, message: str, result: LoweredModel | None = None) -> None:
        super().__init__(message)
        self.result = result
        self.report: Report | None = result.report if result else None
        self.verification: Verification | None = result.verification if result else None


class CompilerCrashError(RuntimeError):
    """The vendor's compiler ended its process, and no op is to blame that could be left on the CPU."""


def brief(error: BaseException) -> str:
    """The start of an error's own text, without the wrappers that pass managers put around it."""
    while error.__cause__ is not None and "An error occurred when running" in str(error):
        error = error.__cause__
    text = str(error).partition("Traceback (most recent")[0].partition("While executing %")[0]
    text = " ".join(text.split()) or type(error).__name__
    return text if len(text) <= _LONGEST_DETAIL else text[:_LONGEST_DETAIL] + "..."


def is_lack_of_memory(error: BaseException | None) -> bool:
    """torch and safetensors report it as an error of another type."""
    if error is None:
        return False
    said = re.search(r"(cannot|can't|could not) allocate|out of memory|bad_alloc", str(error), re.IGNORECASE)
    return isinstance(error, MemoryError) or bool(said) or is_lack_of_memory(error.__cause__)


def suggestion(name: str, known: Iterable[str]) -> str:
    by_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_case, n=1, cutoff=0.75)
    return f" Did you mean {by_case[close[0]]}?" if close else ""


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise InputError(f"tolerance must be a finite number from 0 up, not {tolerance!r}.")
