"""Checks, in linear time, that all of a graph's partitions together can become delegates.

Each partition turns into one call, so the test is whether the graph stays acyclic with every partition
contracted to a vertex. Checking partitions one at a time misses two that each wait for the other.
"""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Iterable

from torch.fx import Graph, Node

from etnpu.exir.graph.provenance import describe

Vertex = int | Node  # the number of a partition, or a node that is in none


def find_cycle(graph: Graph, partitions: Iterable[Iterable[Node]]) -> list[Node] | None:
    """A path that leaves a partition and comes back to it, or None if the partitions are valid.

    Each node of the path feeds the next or shares a partition with it. The first and last share one too.
    """
    return _find_cycle(graph, _numbered(graph, partitions))


def validate_partitions(graph: Graph, partitions: Iterable[Iterable[Node]]) -> None:
    """Raises a ValueError that gives the path, if the partitions are on a cycle."""
    numbers = _numbered(graph, partitions)
    if path := _find_cycle(graph, numbers):
        places = [f"partition {numbers[node]}" if node in numbers else "no partition" for node in path]
        steps = "".join(f"\n  {place}: {describe(node)}" for place, node in zip(places, path))
        raise ValueError(
            f"Invalid partitions: {places[0]} depends on its own result, along this path:{steps}\n"
            "Put the path's first and last nodes in different partitions, or keep one of them on the CPU."
        )


def _numbered(graph: Graph, partitions: Iterable[Iterable[Node]]) -> dict[Node, int]:
    numbers: dict[Node, int] = {}
    members = set(graph.nodes)
    for number, partition in enumerate(partitions):
        for node in partition:
            if node not in members:
                raise ValueError(f"Invalid partitions: {describe(node)} of partition {number} is not in the graph.")
            if numbers.setdefault(node, number) != number:
                raise ValueError(f"Invalid partitions: {describe(node)} is in partitions {numbers[node]} and {number}.")
    return numbers


def _find_cycle(graph: Graph, numbers: dict[Node, int]) -> list[Node] | None:
    edges: dict[tuple[Vertex, Vertex], tuple[Node, Node]] = {}  # each contracted edge, and one real edge behind it
    for node in graph.nodes:
        for source in node.all_input_nodes:
            edges.setdefault((numbers.get(source, source), numbers.get(node, node)), (source, node))
    sorter: graphlib.TopologicalSorter[Vertex] = graphlib.TopologicalSorter()
    for tail, head in edges:
        if tail != head:
            sorter.add(head, tail)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        steps = [edges[pair] for pair in itertools.pairwise(error.args[1])]
        start = next(i for i, (source, _) in enumerate(steps) if source in numbers)
        return [node for node, _ in itertools.groupby(itertools.chain(*steps[start:], *steps[:start]))]
    return None
