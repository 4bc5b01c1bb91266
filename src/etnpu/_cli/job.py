"""What the worker of `etnpu lower` tells the command. Reading it must not import torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# Starts a stage, or with a second argument, says how far the stage has come.
Announce = Callable[..., None]


@dataclass
class Outcome:
    summary: str
    warnings: list[str]
    report: Path | None = None
    pte: Path | None = None
    failure: str = ""  # The check that failed, where there is no `pte`.
