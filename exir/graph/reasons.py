"""Why a node stays on the CPU, recorded on the node by whatever decides it."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from torch.fx import Node

from etnpu.exir.graph.provenance import get_note, set_note

_REASON = "etnpu_cpu_reason"
_PINNED = "etnpu_cpu_pinned"


class Cause(enum.StrEnum):
    DTYPE = "data_type"
    SHAPE = "shape"
    SKIPPED = "skipped"
    NO_BUILDER = "no_builder"
    NO_RUNTIME_INPUT = "no_runtime_input"
    SIZE_LIMIT = "size_limit"
    REJECTED = "rejected"  # by the backend's check of one op
    COMPILE_FAILED = "compile_failed"  # by the backend's compiler, in a graph
    RANGE = "fp16_range"  # a value that it reads or gives overflows or underflows
    CRASH = "crash"  # of the backend's check, its compiler or its emulator
    WRONG_RESULT = "wrong_result"  # seen when the model was compiled and run
    BOUNDARY = "boundary"  # converts a value for a delegate or for another CPU op


@dataclass(frozen=True)
class Reason:
    cause: Cause
    detail: str


def record_reason(node: Node, reason: Reason | None) -> None:
    """Notes why `node` is on the CPU, or with None, that it no longer is."""
    set_note(node, _REASON, reason and [reason.cause.value, reason.detail])


def cpu_reason(node: Node) -> Reason | None:
    note = get_note(node, _REASON)
    return note and Reason(Cause(note[0]), note[1])


def pin_to_cpu(node: Node, reason: Reason) -> None:
    """Keeps `node`, and whatever it is decomposed into, out of every NPU delegate."""
    record_reason(node, reason)
    set_note(node, _PINNED, True)


def is_pinned(node: Node) -> bool:
    return bool(get_note(node, _PINNED))
