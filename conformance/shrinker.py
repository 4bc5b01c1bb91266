"""Cuts a failing program down to the lines that its failure needs."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator

import torch

from conformance.modes import Mode
from conformance.program import Leaf, Program, is_write, names_in, values_of


def shrink(program: Program, mode: Mode, fails: Callable[[Program], bool]) -> Program:
    """Each call of `fails` is a lowering, so the boldest cuts are tried first, and none twice."""
    tried = {program}
    while True:
        for candidate in _smaller(program, mode):
            candidate = candidate.without_unread_leaves()
            if candidate not in tried:
                tried.add(candidate)
                if values_of(candidate, mode) is not None and fails(candidate):
                    program = candidate
                    break
        else:
            return program


def _smaller(program: Program, mode: Mode) -> Iterator[Program]:
    count, half = len(program.outputs), len(program.outputs) // 2
    for outputs in (program.outputs[:half], program.outputs[half:]) if half else (program.outputs,):
        yield _live(dataclasses.replace(program, outputs=outputs))
    positions = _middle_first(len(program.lines))
    for end in positions:
        ends_in = tuple(names_in(program.lines[end])[:1])
        yield _live(dataclasses.replace(program, lines=program.lines[: end + 1], outputs=ends_in))
    values = values_of(program, mode) or {}
    for position in positions:
        yield from _without_line(program, position, values)
    for position in range(count) if half else ():
        yield dataclasses.replace(program, outputs=program.outputs[:position] + program.outputs[position + 1 :])
    if program.calls > 1:
        yield dataclasses.replace(program, calls=1)


def _middle_first(count: int) -> list[int]:
    return sorted(range(count), key=lambda position: abs(position - (count - 1) / 2))


def _live(program: Program) -> Program:
    """Without the lines that reach no output. A write may reach one through any name that is linked to its target."""
    needed = set(program.outputs)
    while True:
        kept = [line for line in program.lines if _root_names(program, line) & needed]
        grown = needed.union(*map(names_in, kept))
        if grown == needed:
            return dataclasses.replace(program, lines=tuple(kept))
        needed = grown


def _root_names(program: Program, line: str) -> set[str]:
    """What the line makes, or for a write its target and all that the target could be a view of."""
    names = names_in(line)[:1]
    for earlier in reversed(program.lines) if is_write(line) else ():
        if not is_write(earlier) and names_in(earlier)[0] == names[-1]:
            names += names_in(earlier)[1:2]
    return set(names)


def _without_line(program: Program, position: int, values: dict[str, torch.Tensor]) -> Iterator[Program]:
    line = program.lines[position]
    rest = dataclasses.replace(program, lines=program.lines[:position] + program.lines[position + 1 :])
    made = names_in(line)[0]
    if is_write(line) or made not in names_in(" ".join(rest.lines + rest.outputs)):
        yield rest
    elif made in values and made not in program.outputs:
        leaf = Leaf(f"x1{made[1:]:0>2}", _maker(values[made]), position)
        is_written = any(is_write(other) and made in _root_names(program, other) for other in program.lines)
        if is_written:  # A write to an input would be another kind of program.
            lines = (*program.lines[:position], f"{made} = {leaf.name}.clone()", *program.lines[position + 1 :])
        else:
            lines = tuple(re.sub(rf"\b{made}\b", leaf.name, other) for other in rest.lines)
        if leaf.name not in line:
            yield _live(dataclasses.replace(program, leaves=(*program.leaves, leaf), lines=lines))


def _maker(like: torch.Tensor) -> str:
    shape = tuple(like.shape)
    if like.is_floating_point():
        return f"quarters({shape}"
    if like.dtype == torch.bool:
        return f"masks({shape}"
    low, high = (int(like.min()), int(like.max())) if like.numel() else (0, 0)
    return f"integers({shape}, {low}, {high + 1}, {like.dtype}"
