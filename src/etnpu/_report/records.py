"""The report's rows. Their fields are the JSON format: a change of name or meaning needs a new version."""

from __future__ import annotations

from dataclasses import dataclass

FORMAT = "etnpu-report"
VERSION = 1
UNRECORDED = "unrecorded"


@dataclass(frozen=True)
class Op:
    node_id: str
    op: str
    module: str | None
    source: str | None


@dataclass(frozen=True)
class CpuOp(Op):
    method: str
    step: int
    cause: str
    detail: str
    origins: tuple[str, ...]
    runs_as: tuple[str, ...]


@dataclass(frozen=True)
class Delegate:
    name: str
    backend: str
    method: str
    step: int
    input_bytes: int | None
    output_bytes: int | None
    compiled_bytes: int
    ops: tuple[Op, ...]
