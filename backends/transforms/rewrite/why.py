"""Why a rule exists, and what its samples do without it."""

from __future__ import annotations

import dataclasses
import enum


class Symptom(enum.Enum):
    """The values are the manual's words."""

    WRONG = "wrong values"
    REFUSED = "a refusal"  # By a check of ops or by the compiler, so that an op runs on the CPU, if it can.
    CRASH = "a crash"  # Of the compiler, or when the program runs.
    RAISES = "an exception"
    SLOW = "more cycles"


@dataclasses.dataclass(frozen=True)
class Why:
    cause: str
    symptom: Symptom


class Grounds:
    """What a rule can be for. The rule adds how that shows, as in `why=STOCK_BUG.exception`."""

    def __init__(self, cause: str) -> None:
        self.wrong_values, self.refusal = Why(cause, Symptom.WRONG), Why(cause, Symptom.REFUSED)
        self.crash, self.exception = Why(cause, Symptom.CRASH), Why(cause, Symptom.RAISES)


MISSING_FORM = Grounds("Missing form")
STOCK_BUG = Grounds("Bug in stock")  # A fault of an NPU's tools names their version, in that backend's registry.
SPEED = Why("Speed", Symptom.SLOW)
