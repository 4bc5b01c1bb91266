"""The search for a backend that refuses a graph without runtime inputs, as HTP does.

The estimate before decomposition and the real partitioning both call it, with different predicates.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Graph, Node

from etnpu.exir.partition import Predicate, constant_only_nodes, find_partitions, supported_nodes


def find_runnable_partitions(graph: Graph, is_supported: Predicate, is_weight: Predicate) -> list[list[Node]]:
    """The partitions that read a runtime input, without the constants that only CPU ops need.

    Such a constant gains nothing from a trip through the NPU, and that trip would count as a crossing.
    """
    nodes = list(graph.nodes)
    supported = supported_nodes(nodes, is_supported)
    constants = constant_only_nodes(nodes, is_weight)
    for node in reversed(nodes):
        if node in constants and not any(user in supported or user.op == "output" for user in node.users):
            supported.discard(node)
    partitions = find_partitions(graph, supported.__contains__, is_constant=is_weight)
    return [partition for partition in partitions if reads_runtime_input(partition, is_weight)]


def reads_runtime_input(partition: Iterable[Node], is_weight: Predicate) -> bool:
    """Whether anything is passed to the partition's delegate when it runs. A CPU op's result counts."""
    members = set(partition)
    return any(n not in members and not is_weight(n) for node in members for n in node.all_input_nodes)
