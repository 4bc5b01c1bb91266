"""Puts compiled delegates into a program without a scan of the whole graph for each.

exir looks through the graph for the next free debug handle, and again to drop the weights that the delegate took.
Here the handle comes from the previous delegate, and the weights of all delegates are dropped together.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from executorch.exir.lowered_backend_module import _unsafe_adjust_original_program
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.seam import Seam, applied

_API = "executorch.exir.backend.backend_api"


@dataclass
class _Inserted:
    delegate: Node  # The latest, which has the graph's highest debug handle.
    taken_inputs: dict[str, Any] = field(default_factory=dict)


class _Batch:
    """Relies on the order of `_insert_lowered_submodule`'s parameters, which its one caller passes by position."""

    def __init__(self) -> None:
        self._inserted: dict[ExportedProgram, _Inserted] = {}

    def inserting(self, stock: Callable[..., None]) -> Callable[..., None]:
        def insert(part: ExportedProgram, program: ExportedProgram, call: Node, *rest: Any) -> None:
            *_, is_submodule, taken_inputs, taken_outputs = rest
            earlier = self._inserted.get(program)
            if is_submodule or taken_outputs or earlier is None:
                stock(part, program, call, *rest)
            else:
                view = SimpleNamespace(graph_module=SimpleNamespace(graph=SimpleNamespace(nodes=[earlier.delegate])))
                with applied([Seam(f"{_API}:_unsafe_adjust_original_program", lambda _stock: lambda *_: None)]):
                    stock(part, view, call, *rest)
                earlier.taken_inputs.update(taken_inputs)
            if not is_submodule:
                delegate = call.prev  # An erased node still points at its neighbours.
                self._inserted.setdefault(program, _Inserted(delegate)).delegate = delegate

        return insert

    def finish(self) -> None:
        for program, inserted in self._inserted.items():
            if inserted.taken_inputs:
                _unsafe_adjust_original_program(program, inserted.delegate, inserted.taken_inputs, {})


def _batched(stock: Callable[..., None]) -> Callable[..., None]:
    def lower_all(*args: Any, **kwargs: Any) -> None:
        batch = _Batch()
        with applied([Seam(f"{_API}:_insert_lowered_submodule", batch.inserting)]):
            stock(*args, **kwargs)
        batch.finish()

    return lower_all


def batched_insertion() -> contextlib.AbstractContextManager[None]:
    return applied([Seam(f"{_API}:lower_all_submodules_to_backend", _batched)])
