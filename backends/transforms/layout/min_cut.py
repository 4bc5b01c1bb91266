"""Decides which ops make a proposed move and which stay, all at once, by a minimum cut."""

from __future__ import annotations

from collections.abc import Collection, Hashable

import networkx as nx

STAYS, MOVES = "stays", "moves"  # Stand for an op that is sure to stay, and one that is sure to move.


class Choice:
    """A sum of costs over stay-or-move choices, in the two forms that a cut can hold exactly."""

    def __init__(self) -> None:
        self._network = nx.DiGraph()
        self._network.add_nodes_from((STAYS, MOVES))

    def pay_if_any_leaves(self, stayer: Hashable, others: Collection[Hashable], cost: int) -> None:
        """Costs `cost`, once, if `stayer` stays and any of `others` moves."""
        self._add(stayer, self._any_of(others, outward=True), cost)

    def pay_if_any_lags(self, mover: Hashable, others: Collection[Hashable], cost: int) -> None:
        """Costs `cost`, once, if `mover` moves and any of `others` stays."""
        self._add(self._any_of(others, outward=False), mover, cost)

    def cheapest(self) -> set[Hashable]:
        """Holds the ops that move. Of equally cheap choices, it is the one that moves the fewest."""
        _, (_, moved) = nx.minimum_cut(self._network, STAYS, MOVES, flow_func=nx.flow.boykov_kolmogorov)
        return moved

    def _any_of(self, ops: Collection[Hashable], outward: bool) -> Hashable:
        if len(ops) == 1:
            return next(iter(ops))
        hub = len(self._network)
        self._network.add_edges_from((hub, op) if outward else (op, hub) for op in ops)  # No capacity: never cut.
        return hub

    def _add(self, stayer: Hashable, mover: Hashable, cost: int) -> None:
        before = self._network.get_edge_data(stayer, mover, {"capacity": 0})["capacity"]
        self._network.add_edge(stayer, mover, capacity=before + cost)
