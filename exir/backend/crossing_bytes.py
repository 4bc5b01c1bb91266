"""Moves the ops that could run in several partitions to where the fewest bytes enter and leave delegates.

Such ops form islands among those that cannot move. For each level at which an island's ops can be, a minimum cut
decides which of them stay there and which go on. Where nothing is gained, an op stays.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection

import networkx as nx
import torch
from torch.fx import Node

_STAYS, _GOES = "stays", "goes"


def move_to_cheapest_levels(
    nodes: list[Node], supported: Collection[Node], levels: dict[Node, int], last: int, constants: Collection[Node]
) -> None:
    """Raises `levels` of supported nodes, up to `last`. CPU ops keep theirs."""
    latest: dict[Node, int] = {}
    for node in reversed(nodes):
        if node in supported:
            latest[node] = min([last, *(latest.get(n, levels[n] - 1) for n in node.users if n.op != "output")])
    movable = nx.Graph()
    movable.add_nodes_from(n for n in nodes if n in supported and n not in constants and latest[n] > levels[n])
    movable.add_edges_from([(node, user) for node in movable for user in node.users if user in movable])
    for island in nx.connected_components(movable):
        stops = sorted({level for node in island for level in (levels[node], latest[node])})
        for level, next_level in itertools.pairwise(stops):
            free = {node for node in island if levels[node] == level < latest[node]}
            levels.update(dict.fromkeys(_going(free, level, supported, levels, constants), next_level))


def _going(
    free: set[Node], level: int, supported: Collection[Node], levels: dict[Node, int], constants: Collection[Node]
) -> set[Node]:
    """An edge without a capacity cannot be cut."""
    network = nx.DiGraph()
    operands = {operand for node in free for operand in node.all_input_nodes if operand not in constants}
    for value in free | operands:
        maker, readers = value if value in free else _STAYS, ("readers of", value)
        cost = _cost(value, supported)
        network.add_edge(maker, readers, **({} if cost is None else {"capacity": cost}))
        for user in value.users:
            if user in free:
                network.add_edges_from([(readers, user), (user, maker)])
            elif user in supported and levels[user] > level:
                network.add_edge(readers, _GOES)
    if _GOES not in network or _STAYS not in network:
        return set()
    return free.intersection(nx.minimum_cut(network, _STAYS, _GOES)[1][1])


def _cost(node: Node, supported: Collection[Node]) -> int | None:
    """What it adds if a later partition reads the value. None for the results of an op before they are unpacked."""
    value = node.meta.get("val")
    if node in supported and any(user.target is operator.getitem for user in node.users):
        return None
    if not isinstance(value, torch.Tensor) or (node not in supported and len(node.users) == 1):
        return 0
    size = math.prod(each if isinstance(each, int) else each.node.hint or 1 for each in value.shape)
    leaves_anyway = node not in supported or any(user not in supported for user in node.users)
    return size * value.element_size() * (1 if leaves_anyway else 2)
