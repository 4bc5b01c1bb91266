"""Runs the user's model over successive calls, without changing it or its inputs."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from etnpu._compat.private.torch import tree_leaves
from etnpu._draws import same_draws
from etnpu._inputs import Call, flat_inputs
from etnpu._simulation import State, simulate
from etnpu._state import cloned, keeping, restoring

Model = torch.nn.Module | ExportedProgram
logger = logging.getLogger(__name__)


class Eager:
    """`programs` are the models' exported forms, where the caller has them. All is by method."""

    def __init__(self, models: Mapping[str, Model], programs: Mapping[str, ExportedProgram] | None = None) -> None:
        self._modules = {m: each.module() if isinstance(each, ExportedProgram) else each for m, each in models.items()}
        self._programs: dict[str, ExportedProgram | None] = {
            method: each for method, each in {**models, **(programs or {})}.items() if isinstance(each, ExportedProgram)
        }
        self.is_stateful = False
        self.draws: list[float] = []  # of the last run's random ops

    def outputs(self, calls: Iterable[Call]) -> Iterator[list[Any]]:
        # A model may write to a tensor that none of its modules holds, such as a cache object's.
        elsewhere = [
            each for p in self._programs.values() if p for each in p.constants.values() if torch.is_tensor(each)
        ]
        with keeping(self._modules.values()) as has_changed, restoring(elsewhere) as is_written:
            for call in calls:
                (args, kwargs), program = cloned(call[1:]), self.program(call)
                with same_draws(program.graph if program else None, self.draws):
                    outputs = tree_leaves(cloned(self._modules[call.method](*args, **kwargs)))
                self.is_stateful = self.is_stateful or has_changed() or is_written()
                yield outputs

    def run(self, calls: Sequence[Call]) -> tuple[list[Call], list[list[Any]]]:
        """The calls to check, and their outputs. State shows only in a later call, so a last lone one is made twice."""
        made: list[Call] = []

        def planned() -> Iterator[Call]:
            for call in calls:
                made.append(call)
                yield call
            if self.is_stateful and [call.method for call in calls].count(calls[-1].method) == 1:
                made.append(calls[-1])
                yield calls[-1]

        outputs: list[list[Any]] = []
        self.draws = []
        try:
            outputs.extend(self.outputs(planned()))
        except (IndexError, RuntimeError):
            # A cache may be full by now. That ends the check, provided that every method has had its turn.
            if not self.is_stateful or {call.method for call in made[:-1]} != {call.method for call in calls}:
                raise
        return made[: len(outputs)], outputs

    def program(self, call: Call) -> ExportedProgram | None:
        if call.method not in self._programs:
            try:
                with keeping([module := self._modules[call.method]]):
                    self._programs[call.method] = torch.export.export(module, call.args, call.kwargs)
            except Exception:  # The model may have been exported with options that are not known here.
                logger.debug("Could not export the model", exc_info=True)
                self._programs[call.method] = None
        return self._programs[call.method]

    def state_after(self, calls: Sequence[Call]) -> State:
        state: State = {}
        for call in calls if self.is_stateful else ():
            if program := self.program(call):
                simulate(program, flat_inputs(program, call.args, call.kwargs), state=state)
        return state
