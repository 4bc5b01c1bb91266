"""Draws programs of ordinary ops. A line is kept only if the program stays well-conditioned with it."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable, Mapping
from typing import NamedTuple

from conformance.layers import LAYERS, image_shape
from conformance.modes import Mode
from conformance.program import Program, is_write, names_in, values_of
from conformance.sequences import SEQUENCE_LAYERS, tokens_shape
from conformance.statements import STATEMENTS, Draft, Unfit


class _Lines(NamedTuple):
    weights: Mapping[Callable[[Draft], str], float]
    most_elements: int


_ORDINARY, _ON_IMAGES, _ON_TOKENS = _Lines(STATEMENTS, 4096), _Lines(LAYERS, 80_000), _Lines(SEQUENCE_LAYERS, 80_000)
_EMPTY = Program((), (), (), 1)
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

    def start(draft: Draft) -> None:
        shape = draft.shape_holding(draft.rng.choice(_CHAIN_SIZES))
        kind = draft.one("float", "float", "float", "int32")
        for _ in range(2):
            draft.leaf("x", shape, kind)

    return _side_by_side(random.Random(seed), mode, start, _ORDINARY)


def generate_layers(seed: int | str, mode: Mode) -> Program:
    """Several short chains of layers side by side, each on an image."""
    return _side_by_side(random.Random(seed), mode, lambda d: d.leaf("x", image_shape(d), "float"), _ON_IMAGES)


def generate_sequences(seed: int | str, mode: Mode) -> Program:
    """Several short chains of a transformer's layers side by side, each on a batch of tokens."""
    return _side_by_side(random.Random(seed), mode, lambda d: d.leaf("x", tokens_shape(d), "float"), _ON_TOKENS)


def _side_by_side(rng: random.Random, mode: Mode, start: Callable[[Draft], object], lines: _Lines) -> Program:
    program = _EMPTY
    for _ in range(_CHAINS):
        draft = Draft(rng, program, {})
        start(draft)
        length = len(program.lines) + rng.randint(2, 4)
        for _ in range(_TRIES):
            if len(draft.program.lines) < length:
                draft = _extended(draft, mode, lines, earlier=program) or draft
        program = dataclasses.replace(draft.program, outputs=(*program.outputs, *_outputs(draft)))
    return program.without_unread_leaves()


def _extended(draft: Draft, mode: Mode, lines: _Lines = _ORDINARY, earlier: Program = _EMPTY) -> Draft | None:
    """`earlier` is the start of the draft's program, and has no part in the rest."""
    trial = Draft(draft.rng, draft.program, dict(draft.values))
    (statement,) = draft.rng.choices(list(lines.weights), list(lines.weights.values()))
    try:
        line = statement(trial)
    except Unfit:
        return None
    program = dataclasses.replace(trial.program, lines=(*trial.program.lines, line))
    own = program.leaves[len(earlier.leaves) :], program.lines[len(earlier.lines) :]
    values = values_of(Program(*own, tuple(trial.values) if is_write(line) else (), program.calls), mode)
    if values is None or any(x.numel() > lines.most_elements or x.dim() > _MOST_DIMS for x in values.values()):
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
