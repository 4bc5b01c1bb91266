"""Moves the ops that could run in several partitions to where the fewest bytes enter and leave delegates.

Level by level, such ops form islands among those that cannot move. A minimum cut decides which of an island's ops
stay, and the rest go on to the next level at which they are read. Where nothing is gained, an op stays.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

import networkx as nx
import torch
from torch.fx import Node

_STAYS, _GOES = "stays", "goes"


def move_to_cheapest_levels(
    nodes: list[Node], supported: Collection[Node], levels: dict[Node, int], last: int, constants: Collection[Node]
) -> None:
    """Raises `levels` of supported nodes, up to `last`. CPU ops keep theirs."""
    latest: dict[Node, int] = {}
    waiting: dict[int, set[Node]] = defaultdict(set)
    for node in reversed(nodes):
        if node in supported:
            latest[node] = min([last, *(latest.get(n, levels[n] - 1) for n in node.users if n.op != "output")])
            if any(_needs_company(operand, supported, constants) for operand in node.all_input_nodes):
                latest[node] = levels[node]
            if node not in constants:
                waiting[levels[node]].add(node)
    cost = functools.cache(lambda value: 0 if value in constants else _cost(value, supported))
    last_read = {node: max((levels[n] for n in node.users if n in supported), default=0) for node in nodes}

    for level in range(last):
        free = {node for node in waiting.pop(level, ()) if latest[node] > level}
        going = {node for island in _islands(free) for node in _going(island, level, last_read, cost)}
        for island in _islands(going):
            readers = (user for node in island for user in node.users if user in supported and user not in island)
            stop = min([*map(latest.__getitem__, island), *map(levels.__getitem__, readers)])
            waiting[stop] |= island
            for node in island:
                levels[node] = stop
                last_read.update({operand: max(last_read[operand], stop) for operand in node.all_input_nodes})


def _needs_company(node: Node, supported: Collection[Node], constants: Collection[Node]) -> bool:
    """A constant that is computed for the CPU too. Without its other readers, its partition may have no input."""
    is_computed = node in constants and node in supported
    return is_computed and any(user not in supported and user.op != "output" for user in node.users)


def _islands(nodes: set[Node]) -> Iterator[set[Node]]:
    return nx.connected_components(nx.Graph({node: nodes.intersection(node.all_input_nodes) for node in nodes}))


def _going(island: set[Node], level: int, last_read: dict[Node, int], cost: Callable[[Node], int | None]) -> set[Node]:
    """An edge without a capacity cannot be cut."""
    if all(last_read[node] <= level for node in island):
        return set()
    network = nx.DiGraph()
    network.add_node(_STAYS)
    makers = {value: value if value in island else _STAYS for node in island for value in (node, *node.all_input_nodes)}
    for value, maker in makers.items():
        network.add_edge(maker, ("readers of", value), **({} if cost(value) is None else {"capacity": cost(value)}))
        if last_read[value] > level:
            network.add_edge(("readers of", value), _GOES)
    for node in island:
        for value in node.all_input_nodes:
            network.add_edges_from([(("readers of", value), node), (node, makers[value])])
    return island.intersection(nx.minimum_cut(network, _STAYS, _GOES)[1][1])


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
