"""Failures that the command reports in a few lines, and its exit codes."""

from __future__ import annotations

import enum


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
