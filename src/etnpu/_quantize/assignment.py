"""Gives each op the level that minimizes cycles plus a price times noise, exactly, by one minimum cut.

A tensor is as noisy as the narrower of its two ends, and needs a conversion where they differ. Both costs favour
neighbours that agree, which is what a cut can hold. An op has one node in the network for each step up in level.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

from networkx.utils import UnionFind
from torch.fx import Node

from etnpu._compat.private.torch import tree_leaves
from etnpu._quantize.sensitivity import Sensitivity
from etnpu._quantize.simulation import Mix, Simulation
from etnpu._runner import is_real
from etnpu.backends.transforms.layout.min_cut import MOVES, STAYS, Choice
from etnpu.backends.transforms.precision.costs import CostModel
from etnpu.backends.transforms.precision.formats import Format
from etnpu.exir.graph.op import Op

_FORBIDDEN = 10**18
_MOST = 10**14


class Assignment:
    """`allowed` gives the lowest and the highest level of an op."""

    def __init__(
        self,
        simulation: Simulation,
        sensitivity: Sensitivity,
        formats: Sequence[Format],
        costs: CostModel,
        allowed: Callable[[Node], tuple[int, int]],
    ) -> None:
        self._sensitivity, self._formats, self._costs, self._allowed = sensitivity, formats, costs, allowed
        self.ops = [node for node in simulation.module.graph.nodes if _computes_with_floats(node)]
        self._cycles = {node: [costs.of_op(Op(node, simulation.stored), each) for each in formats] for node in self.ops}
        self._readers = {node: [u for u in node.users if u in self._cycles] for node in self.ops if _is_float(node)}
        units = UnionFind(self.ops)
        for node, readers in self._readers.items():
            for reader in readers:
                if simulation.levels[0].are_tied(node, reader) or not is_real(node.meta["val"]):
                    units.union(node, reader)
        self._unit = {node: units[node].name for node in self.ops}

    def at_price(self, price: float) -> Mix:
        """`price` is in cycles, for noise as strong as the outputs."""
        choice, steps = Choice(), range(1, len(self._formats))
        slope: dict[tuple[str, int], float] = defaultdict(float)  # What the step costs the unit by itself.
        for step in steps:
            for node in self.ops:
                here, (lowest, highest) = (self._unit[node], step), self._allowed(node)
                slope[here] += self._cycles[node][step] - self._cycles[node][step - 1]
                if step <= lowest:
                    choice.pay_if_any_leaves(here, [MOVES], _FORBIDDEN)
                elif step > highest:
                    choice.pay_if_any_lags(here, [STAYS], _FORBIDDEN)
            for node, noise in self._sensitivity.of_weights.items():
                slope[self._unit[node], step] -= _gain(noise, step, price)
            for (node, reader), noise in self._sensitivity.of_operands.items():
                if ends := {(self._unit[end], step) for end in (node, reader) if end in self._unit}:
                    choice.pay_if_any_lags(MOVES, ends, _gain(noise, step, price))
            self._pay_for_conversions(choice, step)
        for (unit, step), cost in slope.items():
            if step > 1:
                choice.pay_if_any_lags((unit, step), [(unit, step - 1)], _FORBIDDEN)
            if cost >= 0:
                choice.pay_if_any_lags((unit, step), [STAYS], round(cost) + 1)
            else:
                choice.pay_if_any_leaves((unit, step), [MOVES], round(-cost))
        raised = choice.cheapest()
        return {node: sum((self._unit[node], step) in raised for step in steps) for node in self.ops}

    def _pay_for_conversions(self, choice: Choice, step: int) -> None:
        for node, readers in self._readers.items():
            if others := {(self._unit[reader], step) for reader in readers} - {(self._unit[node], step)}:
                cost = round(self._costs.of_conversion(Op(node)))
                choice.pay_if_any_leaves((self._unit[node], step), others, cost)
                choice.pay_if_any_lags((self._unit[node], step), others, cost)

    def uniform(self, level: int) -> Mix:
        bounds = {node: self._allowed(node) for node in self.ops}
        return {node: min(max(level, lowest), highest) for node, (lowest, highest) in bounds.items()}

    def cycles(self, mix: Mix) -> float:
        conversions = (
            self._costs.of_conversion(Op(node)) * len({mix[reader] for reader in readers} - {mix[node]})
            for node, readers in self._readers.items()
        )
        return sum(self._cycles[node][mix[node]] for node in self.ops) + sum(conversions)

    def noise(self, mix: Mix) -> float:
        return sum(itertools.chain(*(each.values() for each in self._sensitivity.shares(mix))))


def _gain(noise: Sequence[float], step: int, price: float) -> int:
    """A level with more noise than the one below, as where fp16 overflows, gains nothing."""
    return round(min(max(float(noise[step - 1] - noise[step]), 0) * price, _MOST))


def _is_float(node: Node) -> bool:
    return any(map(is_real, tree_leaves(node.meta.get("val"))))


def _computes_with_floats(node: Node) -> bool:
    return node.op == "call_function" and any(map(_is_float, (node, *node.all_input_nodes)))
