"""Draws programs of ordinary ops. A line is kept only if the program stays well-conditioned with it."""

from __future__ import annotations

import dataclasses
import random

from conformance.modes import Mode
from conformance.program import Program, is_write, names_in, values_of
from conformance.statements import STATEMENTS, Draft, Unfit

_MOST_ELEMENTS = 4096
_MOST_DIMS = 6
_TRIES = 400
_CHAINS = 8
_CHAIN_SIZES = 4, 6, 8, 9, 12, 16, 18, 27, 32, 64, 96, 256


def generate(seed: int | str, mode: Mode) -> Program:
    """One of 5 to 15 ops."""
    rng = random.Random(seed)
    is_stateful = rng.random() < 0.15
    # A second call shows what was wrongly frozen. A quantized model is calibrated on every call.
    draft = Draft(rng, Program((), (), (), 3 if is_stateful else 1 if mode.is_quantized else 2), {})
    shape = draft.shape()
    for dtype in ["float", *rng.choices(["float", "float", "int64", "int32", "bool"], k=rng.randint(0, 2))]:
        draft.leaf("x", shape if rng.random() < 0.6 else draft.shape(), dtype)
    if is_stateful:
        draft.leaf("m.s", shape, "float")

    length = rng.randint(5, 15)
    for _ in range(_TRIES):
        if len(draft.program.lines) < length:
            draft = _extended(draft, mode) or draft
    return dataclasses.replace(draft.program, outputs=_outputs(draft)).without_unread_leaves()


def generate_chains(seed: int | str, mode: Mode) -> Program:
    """Several short chains side by side, each on two tensors of one shape.

    A compiler's peephole rewrites go wrong on such coincidences, and one compile tries many of them.
    """
    rng, program = random.Random(seed), Program((), (), (), 1)
    for _ in range(_CHAINS):
        draft = Draft(rng, program, {})
        earlier = {name for line in program.lines for name in names_in(line)} | {leaf.name for leaf in program.leaves}
        shape, kind = draft.shape_holding(rng.choice(_CHAIN_SIZES)), draft.one("float", "float", "float", "int32")
        for _ in range(2):
            draft.leaf("x", shape, kind)
        length = len(program.lines) + rng.randint(2, 4)
        for _ in range(_TRIES):
            if len(draft.program.lines) < length and (longer := _extended(draft, mode)):
                draft = Draft(rng, longer.program, {n: x for n, x in longer.values.items() if n not in earlier})
        program = dataclasses.replace(draft.program, outputs=(*program.outputs, *_outputs(draft)))
    return program.without_unread_leaves()


def _extended(draft: Draft, mode: Mode) -> Draft | None:
    trial = Draft(draft.rng, draft.program, dict(draft.values))
    (statement,) = draft.rng.choices(list(STATEMENTS), list(STATEMENTS.values()))
    try:
        line = statement(trial)
    except Unfit:
        return None
    program = dataclasses.replace(trial.program, lines=(*trial.program.lines, line))
    values = values_of(dataclasses.replace(program, outputs=tuple(trial.values) if is_write(line) else ()), mode)
    if values is None or any(x.numel() > _MOST_ELEMENTS or x.dim() > _MOST_DIMS for x in values.values()):
        return None
    return Draft(draft.rng, program, values)


def _outputs(draft: Draft) -> tuple[str, ...]:
    """Most of the values that nothing reads, which leaves some dead code. Now and then any other, even twice."""
    rng, lines = draft.rng, draft.program.lines
    read = {name for line in lines for name in names_in(line)[1:]}
    unread = [name for name in draft.values if name.startswith("v") and name not in read]
    chosen = [name for name in unread if rng.random() < 0.8]
    chosen += [rng.choice(list(draft.values)) for _ in range(2) if rng.random() < 0.2]
    return (*chosen, *(name for name in names_in(lines[-1])[:1] if name not in chosen))
