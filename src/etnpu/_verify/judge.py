"""Says how far an output is from eager's, as a share of the range that this output has over all samples."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import Node

from etnpu._inputs import Call, flat_inputs
from etnpu._judge.decisions import Decision, behind
from etnpu._judge.error import peak, relative_error
from etnpu._verify import graphs
from etnpu._verify.eager import Eager
from etnpu._verify.simulation import State, simulate
from etnpu.exir.graph.op import Op


class Judge:
    """`bits` is the width of the program's narrowest activations, or None if it is not quantized."""

    def __init__(self, eager: Eager, calls: Sequence[Call], tolerance: float, bits: int | None) -> None:
        self.eager, self.tolerance, self.bits = eager, tolerance, bits
        self.calls, self.wanted = eager.run(calls)
        self._ranges: dict[tuple[str, int], float] = defaultdict(float)
        self._widen(self.calls, self.wanted)

    def take_ranges_from(self, calls: Sequence[Call]) -> None:
        """For samples that only eager has to run."""
        self._widen(*self.eager.run(calls))

    def errors(self, got: Sequence[Sequence[Any]]) -> list[list[float]]:
        return [[self.error(at, index, y) for index, y in enumerate(outputs)] for at, outputs in enumerate(got)]

    def error(self, at: int, output: int, got: Any, other: Any = None) -> float:
        """Of one output of call number `at`, against eager's or against `other`."""
        call = self.calls[at]
        other, scale = self.wanted[at][output] if other is None else other, self._ranges[call.method, output]
        plain = relative_error(got, other, scale=scale)
        # Only a mismatch is worth exporting the model for.
        if plain <= self.tolerance or not isinstance(node := self._node(call, output), Node):
            return plain
        if decision := Decision.of(node):
            ours = [values for each, values in zip(self.calls, self._behind_decisions) if each.method == call.method]
            return decision.distance(got, other, self._behind_decisions[at], max(map(decision.scale, ours)))
        if self.bits and Op(behind(node)[-1]).base_name == "sigmoid":  # Its codes span 0 to 1, whatever the samples.
            return relative_error(got, other, step=2.0**-self.bits, scale=scale)
        return plain

    def _widen(self, calls: Iterable[Call], wanted: Iterable[Sequence[Any]]) -> None:
        for call, outputs in zip(calls, wanted):
            for index, value in enumerate(outputs):
                self._ranges[call.method, index] = max(self._ranges[call.method, index], peak(value))

    def _node(self, call: Call, output: int) -> Any:
        program = self.eager.program(call)
        return graphs.output_nodes(program)[output] if program else None

    @functools.cached_property
    def _behind_decisions(self) -> list[dict[Node, Any]]:
        state: State = {}
        return [self._values_for_decisions(call, state) for call in self.calls]

    def _values_for_decisions(self, call: Call, state: State) -> dict[Node, Any]:
        values: dict[Node, Any] = {}
        if program := self.eager.program(call):
            outputs = [node for node in graphs.output_nodes(program) if isinstance(node, Node)]
            needed = {node for each in filter(None, map(Decision.of, outputs)) for node in each.reads}

            def keep(node: Node, value: Any) -> Any:
                return values.setdefault(node, value) if node in needed else value

            simulate(program, flat_inputs(program, call.args, call.kwargs), watch=keep, state=state)
        return values
