"""`state="caller"`: the file takes its state as inputs and returns what is new, and `StateKeeper` plays the caller."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from executorch.exir import EdgeProgramManager

from etnpu._compat.private.exir import programs_of
from etnpu._errors import InputError
from etnpu._lower.compilation import Compiled
from etnpu._report.records import CallersState, StateUpdate
from etnpu._report.signatures import CALLERS_STATE
from etnpu._verify.execution import Run
from etnpu.exir.graph.copies import copy_of_edge
from etnpu.exir.state.buffers import is_stateful
from etnpu.exir.state.first_values import compact
from etnpu.exir.state.handing_out import Handed, hand_out_state
from etnpu.exir.state.row_writes import store_rows

FIRST_STATE = "etnpu_first_state"  # in the notes of a method's module


class StateKeeper:
    """Calls methods as if they kept their state. `run(method, inputs)` is a loader's, such as `Module.run_method`."""

    def __init__(self, edge: EdgeProgramManager, run: Run) -> None:
        notes = {name: edge.exported_program(name).graph_module.meta for name in edge.methods}
        self._run, self._slots = run, {name: own.get(CALLERS_STATE, ()) for name, own in notes.items()}
        self.state = {name: x.clone() for own in notes.values() for name, x in own.get(FIRST_STATE, {}).items()}

    def __call__(self, method: str, *inputs: Any) -> list[Any]:
        if method not in self._slots:
            raise InputError(f"The file has no method '{method}'. It has: {', '.join(sorted(self._slots))}.")
        slots: Sequence[CallersState] = self._slots[method]
        outputs = list(
            self._run(method, [*inputs, *(self.state[each.name] for each in slots if each.input is not None)])
        )
        updates = [(self.state[slot.name], each) for slot in slots for each in slot.updates]
        for held, update in updates:
            if update.positions is None or update.dim is None:
                held.copy_(outputs[update.values])
            else:
                store_rows(held, update.dim, outputs[update.positions], outputs[update.values])
        added = [at for _, each in updates for at in (each.values, each.positions) if at is not None]
        return outputs[: min(added, default=len(outputs))]


def with_callers_state(plain: Compiled) -> Compiled:
    if not any(is_stateful(plain.edge.exported_program(method)) for method in plain.edge.methods):
        raise InputError('`state="caller"` has no effect, since the model writes to no buffer.')
    edge, names = copy_of_edge(plain.edge), dict[Hashable, str]()
    for method, program in programs_of(edge).items():
        handed = hand_out_state(program)
        for buffer in (each.buffer for each in handed):
            names.setdefault(
                buffer.identity(), f"{method}.{buffer.name}" if buffer.name in names.values() else buffer.name
            )
        notes = program.graph_module.meta
        notes[CALLERS_STATE] = tuple(_record(names[each.buffer.identity()], each) for each in handed)
        notes[FIRST_STATE] = {names[each.buffer.identity()]: each.buffer.first_value for each in handed}
    return dataclasses.replace(plain, edge=edge)


def _record(name: str, handed: Handed) -> CallersState:
    first = handed.buffer.first_value
    start = one.item() if (one := compact(first.detach())).numel() == 1 else None
    updates = tuple(StateUpdate(*each) for each in handed.updates)
    return CallersState(name, str(first.dtype).removeprefix("torch."), tuple(first.shape), start, handed.input, updates)
