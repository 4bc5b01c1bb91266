"""Splits a set of nodes into the fewest acyclic partitions, where some edges must not be cut.

Nodes joined by such edges form a *region*. The search runs on a graph with one node for each region, so it
cannot cut one. A region that a path leaves for the CPU and then re-enters fits no partition. There, a node
stays only with its sole consumer, which never makes a cycle, and the caller deals with the edges that are cut.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import networkx as nx
from torch.fx import Graph, Node

from etnpu.exir.partition import Predicate, find_partitions

EdgePredicate = Callable[[Node, Node], bool]


def find_regions(nodes: Iterable[Node], is_inseparable: EdgePredicate) -> list[set[Node]]:
    """Groups nodes that are joined by inseparable edges, each of which is given as (source, user)."""
    joined = nx.Graph()
    joined.add_nodes_from(nodes)
    edges = [(source, node) for node in joined for source in node.all_input_nodes if source in joined]
    joined.add_edges_from(edge for edge in edges if is_inseparable(*edge))
    return list(nx.connected_components(joined))


def resplit(
    graph: Graph,
    members: Collection[Node],
    is_inseparable: EdgePredicate,
    *,
    is_constant: Predicate | None = None,
    followers: Collection[Node] = (),
) -> list[list[Node]]:
    """The fewest partitions of `members`, in an order in which they can run.

    `is_constant` says which placeholders are weights. `followers` go as late as their consumers allow.
    """
    nodes = [node for node in graph.nodes if node.op != "output"]
    units, unit_of = _contract(nodes, find_regions([n for n in nodes if n in members], is_inseparable))
    contents = nx.get_node_attributes(units, "nodes")
    if cyclic := {
        n for unit in contents.values() if len(unit) > 1 and any(m not in members for m in unit) for n in unit
    }:

        def still_inseparable(source: Node, user: Node) -> bool:
            return is_inseparable(source, user) and (source not in cyclic or len(source.users) == 1)

        units, unit_of = _contract(nodes, find_regions([n for n in nodes if n in members], still_inseparable))
        contents = nx.get_node_attributes(units, "nodes")

    order = list(nx.topological_sort(units))
    places = _search(units, order, members, is_constant)
    for unit in reversed(order):
        if all(node in followers for node in contents[unit]) and all(user in places for user in units[unit]):
            places[unit] = min((places[user] for user in units[unit]), default=places[unit])

    partitions: dict[int, list[Node]] = {}
    for node in nodes:
        if node in members:
            partitions.setdefault(places[unit_of[node]], []).append(node)
    return [partitions[place] for place in sorted(partitions)]


def _contract(nodes: list[Node], regions: list[set[Node]]) -> tuple[nx.DiGraph, dict[Node, int]]:
    """The acyclic graph of *units*: regions and single nodes, merged where they wait for each other."""
    numbers = {node: number for number, region in enumerate(regions) for node in region}
    vertices = {node: numbers.get(node, node) for node in nodes}
    contracted = nx.DiGraph()
    contracted.add_nodes_from(vertices.values())
    contracted.add_edges_from((vertices[source], vertices[node]) for node in nodes for source in node.all_input_nodes)
    units = nx.condensation(contracted)
    unit_of = {node: units.graph["mapping"][vertex] for node, vertex in vertices.items()}
    for node, unit in unit_of.items():
        units.nodes[unit].setdefault("nodes", []).append(node)
    return units, unit_of


def _search(
    units: nx.DiGraph, order: list[int], members: Collection[Node], is_constant: Predicate | None
) -> dict[int, int]:
    """The number of the partition of each unit of members."""
    outline = Graph()
    stand_ins: dict[int, Node] = {}
    originals: dict[Node, Node] = {}
    for unit in order:
        original = units.nodes[unit]["nodes"][0]
        if original.op == "placeholder":
            stand_ins[unit] = outline.placeholder(f"unit{unit}")
        else:
            sources = tuple(stand_ins[source] for source in units.pred[unit])
            stand_ins[unit] = outline.create_node("call_function", tuple, sources, name=f"unit{unit}")
        originals[stand_ins[unit]] = original
    partitions = find_partitions(
        outline,
        lambda node: originals[node] in members,
        is_constant=lambda node: is_constant is not None and is_constant(originals[node]),
    )
    places = {node: place for place, partition in enumerate(partitions) for node in partition}
    return {unit: places[node] for unit, node in stand_ins.items() if node in places}
