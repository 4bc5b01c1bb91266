"""Says how far each output of some calls is from eager's, as a share of its scale over all samples."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch.fx import Node

from etnpu import _graphs as graphs
from etnpu._draws import after_random_ops
from etnpu._inputs import Call, flat_inputs
from etnpu._judge.decisions import Decision
from etnpu._judge.scale import Scales
from etnpu._judge.survey import Survey
from etnpu._runner import is_real
from etnpu._simulation import State, simulate
from etnpu._state import cloned
from etnpu._verify.eager import Eager
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.op import is_tensor

Chosen = Mapping[str, Collection[int] | None]  # By method, the outputs that count. None is all of them.


class Judge:
    """`bits` is the width of the program's narrowest activations, or None if it is not quantized."""

    def __init__(self, eager: Eager, calls: Sequence[Call], tolerance: float, bits: int | None, chosen: Chosen) -> None:
        self.eager, self.tolerance, self.bits, self.chosen = eager, tolerance, bits, dict(chosen)
        self.calls, self.wanted = eager.run(calls)
        self.draws = eager.draws
        self._surveys: dict[str, Survey] = {}
        self._decisions: dict[tuple[str, int], Decision] = {}
        self._behind_decisions = self._survey(self.calls, self.wanted)

    def take_ranges_from(self, calls: Sequence[Call]) -> None:
        """For samples that only eager has to run."""
        self._survey(*self.eager.run(calls))

    def errors(self, got: Sequence[Sequence[Any]]) -> list[list[float]]:
        return [[self.error(at, index, y) for index, y in enumerate(outputs)] for at, outputs in enumerate(got)]

    def error(self, at: int, output: int, got: Any, other: Any = None) -> float:
        """Of one output of call number `at`, against eager's or against `other`."""
        method = self.calls[at].method
        other, scale = self.wanted[at][output] if other is None else other, self.scales[method][output]
        plain = scale.error(got, other, self.bits) if scale else 0.0
        if plain and (decision := self._decisions.get((method, output))):
            ours = [values for each, values in zip(self.calls, self._behind_decisions) if each.method == method]
            behind = decision.distance(got, other, self._behind_decisions[at], max(map(decision.scale, ours)))
            return min(plain, behind) if is_real(other) else behind
        return plain

    def leave_out_random_outputs(self) -> list[int]:
        """For a program that draws its numbers otherwise than eager does."""
        left_out = []
        for call in {call.method: call for call in self.calls}.values():
            if program := self.eager.program(call):
                outputs, tainted = graphs.output_nodes(program), after_random_ops(program.graph)
                left_out += [at for at, node in enumerate(outputs) if node in tainted]
                self.scales[call.method] = [
                    None if n in tainted else s for n, s in zip(outputs, self.scales[call.method])
                ]
        return sorted(set(left_out))

    def _survey(self, calls: Sequence[Call], wanted: Sequence[Sequence[Any]]) -> list[dict[Node, Any]]:
        """Returns, for each call, the values behind its decisions."""
        state: State = {}
        behind = [self._watch(call, state) for call in calls]
        for call, outputs in zip(calls, wanted):
            self._surveys[call.method].add(outputs)
        self.scales: dict[str, Scales] = {m: each.scales(self.chosen.get(m)) for m, each in self._surveys.items()}
        return behind

    def _watch(self, call: Call, state: State) -> dict[Node, Any]:
        program, values = self.eager.program(call), dict[Node, Any]()
        if call.method not in self._surveys:
            outputs = graphs.output_nodes(program) if program else []
            self._surveys[call.method] = Survey(
                outputs, stored_values(program.graph_module, program) if program else None
            )
            found = {at: Decision.of(node) for at, node in enumerate(outputs) if is_tensor(node)}
            self._decisions.update({(call.method, at): each for at, each in found.items() if each})
        needed = {node for (method, _), each in self._decisions.items() if method == call.method for node in each.reads}

        def watch(node: Node, value: Any) -> Any:
            if node in needed:
                values[node] = cloned(value)
            return self._surveys[call.method].watch(node, value)

        if program:
            simulate(program, flat_inputs(program, call.args, call.kwargs), watch=watch, state=state)
        return values
