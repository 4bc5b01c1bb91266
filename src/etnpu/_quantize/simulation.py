"""Runs a float graph as if each op had one of several formats, with no Q/DQ graph to build for each mix."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from etnpu._mapping import mapped
from etnpu._quantize.encodings import Encodings
from etnpu._runner import Inputs, Runner, is_real
from etnpu.exir.graph.stored import Stored

Mix = Mapping[Node, int]  # Each op's level, an index of `Simulation.levels`. An op that is left out has the last.


class Simulation:
    """`levels` go from the narrowest format to the widest. `rounded` replaces layers' weights where not in float."""

    def __init__(
        self, module: GraphModule, levels: Sequence[Encodings], rounded: Mapping[Node, Tensor] | None = None
    ) -> None:
        self.module, self.levels, self.rounded = module, levels, rounded or {}
        self.runner = Runner(module)
        self.stored = Stored(module, is_written=self.runner.aliases.writes)
        self._weights: dict[tuple[Node, Node, int], Tensor] = {}

    def outputs(
        self, mix: Mix, samples: Sequence[Inputs], watch: Callable[[Node, Tensor], object] | None = None
    ) -> Iterator[list[Any]]:
        return _Mixed(self, mix, watch).outputs(samples)

    def weight(self, node: Node, reader: Node, level: int, value: Tensor) -> Tensor:
        key = node, reader, level
        if key not in self._weights:
            encodings = self.levels[level]
            if reader in self.rounded and node is reader.args[1] and not encodings.is_float:
                value = self.rounded[reader]
            weight = encodings.of_operand(node, reader, value.detach())
            twins = (self._weights.get((node, reader, other)) for other in range(len(self.levels)))
            self._weights[key] = next(
                (twin for twin in twins if twin is not None and torch.equal(twin, weight)), mapped(weight)
            )
        return self._weights[key]


class _Mixed(Runner):
    def __init__(self, simulation: Simulation, mix: Mix, watch: Callable[[Node, Tensor], object] | None) -> None:
        super().__init__(simulation.module, watch)
        self.aliases = simulation.runner.aliases
        self.simulation, self.mix = simulation, mix

    def compute(self, node: Node, operands: dict[Node, Any]) -> Any:
        if node.op == "output":
            return super().compute(node, operands)
        simulation, level = self.simulation, self._level(node)
        encodings = simulation.levels[level]
        for operand, value in operands.items():
            if not is_real(value):
                continue
            if simulation.stored.is_weight(operand):
                operands[operand] = simulation.weight(operand, node, level, value)
            elif self.may_copy(operand, node):
                is_rounded = operand.op == "call_function" and self._level(operand) == level
                operands[operand] = encodings.of_operand(operand, node, value, is_rounded=is_rounded)
        result = super().compute(node, operands)
        if not is_real(result):
            return result
        rounded = encodings.of_result(node, result)
        is_shared = node in self.aliases.bases and self.aliases.is_written_from(node, node)
        return result if is_shared else rounded

    def _level(self, node: Node) -> int:
        return self.mix.get(node, len(self.simulation.levels) - 1)
