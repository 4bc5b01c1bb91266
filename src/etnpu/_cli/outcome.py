"""What the worker of `etnpu lower` tells the command. Reading it must not import torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from etnpu._cli.errors import CommandError


@dataclass
class Outcome:
    summary: str = ""
    warnings: list[str] = field(default_factory=list)
    files: list[tuple[Path, str]] = field(default_factory=list)  # Each where it is, and where the user wants it.
    failure: CommandError | None = None
