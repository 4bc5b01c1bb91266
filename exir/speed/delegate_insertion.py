"""Puts compiled delegates into a program without a scan of the whole graph for each.

exir looks through the graph for the next free debug handle, and again to drop the weights that the delegate took.
Here the handle comes from the previous delegate, and the weights of all delegates are dropped together.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.private.exir import unsafe_adjust_original_program
from etnpu.exir.speed.gate import Function, Gate


@dataclass
class _Inserted:
    delegate: Node  # The latest, which has the graph's highest debug handle.
    taken_inputs: dict[str, Any] = field(default_factory=dict)


class Batch:
    """Relies on the order of `_insert_lowered_submodule`'s parameters, which its one caller passes by position."""

    def __init__(self, postponing: Gate[bool]) -> None:
        self._postponing = postponing
        self._inserted: dict[ExportedProgram, _Inserted] = {}

    def insert(self, stock: Function, part: ExportedProgram, program: ExportedProgram, call: Node, *rest: Any) -> None:
        *_, is_submodule, taken_inputs, taken_outputs = rest
        earlier = self._inserted.get(program)
        if is_submodule or taken_outputs or earlier is None:
            stock(part, program, call, *rest)
        else:
            view = SimpleNamespace(graph_module=SimpleNamespace(graph=SimpleNamespace(nodes=[earlier.delegate])))
            with self._postponing.holding(True):
                stock(part, view, call, *rest)
            earlier.taken_inputs.update(taken_inputs)
        if not is_submodule:
            delegate = call.prev  # An erased node still points at its neighbours.
            self._inserted.setdefault(program, _Inserted(delegate)).delegate = delegate

    def finish(self) -> None:
        for program, inserted in self._inserted.items():
            if inserted.taken_inputs:
                unsafe_adjust_original_program(program, inserted.delegate, inserted.taken_inputs, {})


def batched(batches: Gate[Batch], postponing: Gate[bool], stock: Function) -> Function:
    """While `postponing` is open, the weights that a delegate took stay in the program."""

    def lower_all(*args: Any, **kwargs: Any) -> None:
        batch = Batch(postponing)
        with batches.holding(batch):
            stock(*args, **kwargs)
        batch.finish()

    return lower_all
