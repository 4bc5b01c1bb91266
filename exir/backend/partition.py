"""Groups supported nodes into the fewest acyclic partitions, in linear time.

A node's *level* is the largest number of NPU-to-CPU crossings on any path that reaches it. Levels never
fall along an edge, and a path that leaves the NPU comes back at a higher level, so the supported nodes of
one level are a partition that is on no cycle. A path with n crossings visits n + 1 runs of supported nodes,
no two of which can share a partition, so no acyclic grouping has fewer.

Any other levels that obey those two rules, within the same range, are as good. A reverse sweep uses that
slack to move each node that depends on no input as late as its consumers allow, which is beside them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable

from torch.fx import Graph, Node

Predicate = Callable[[Node], bool]


def find_partitions(graph: Graph, is_supported: Predicate, *, is_constant: Predicate | None = None) -> list[list[Node]]:
    """The fewest partitions that hold all supported nodes, in an order in which they can run.

    `is_supported` is asked once about each op, in graph order. A getitem of an op goes where that op goes.
    `is_constant` says which placeholders are weights; without it, all are runtime inputs.
    """
    nodes = list(graph.nodes)
    supported = supported_nodes(nodes, is_supported)
    levels = _earliest_levels(nodes, supported)
    last = max((levels[node] for node in supported), default=-1)
    _delay(nodes, supported, levels, last, constant_only_nodes(nodes, is_constant))
    partitions: list[list[Node]] = [[] for _ in range(last + 1)]
    for node in nodes:
        if node in supported:
            partitions[levels[node]].append(node)
    return partitions


def supported_nodes(nodes: Iterable[Node], is_supported: Predicate) -> set[Node]:
    supported: set[Node] = set()
    for node in nodes:
        producer = tuple_producer(node)
        if producer in supported if producer else node.op.startswith("call_") and is_supported(node):
            supported.add(node)
    return supported


def tuple_producer(node: Node) -> Node | None:
    """The op whose result a getitem unpacks."""
    source = node.args[0] if node.target is operator.getitem else None
    return source if isinstance(source, Node) and source.op.startswith("call_") else None


def constant_only_nodes(nodes: Iterable[Node], is_constant: Predicate | None) -> set[Node]:
    """The nodes that no runtime input reaches."""
    constants: set[Node] = set()
    for node in nodes:
        if node.op == "placeholder":
            if is_constant is not None and is_constant(node):
                constants.add(node)
        elif node.op != "output" and constants.issuperset(node.all_input_nodes):
            constants.add(node)
    return constants


def _earliest_levels(nodes: list[Node], supported: Collection[Node]) -> dict[Node, int]:
    levels: dict[Node, int] = {}
    for node in nodes:
        on_cpu = node not in supported
        levels[node] = max((levels[n] + (on_cpu and n in supported) for n in node.all_input_nodes), default=0)
    return levels


def _delay(
    nodes: list[Node], supported: Collection[Node], levels: dict[Node, int], last: int, constants: Collection[Node]
) -> None:
    """Moves constants, and the dequantize ops that belong to their consumers, as late as they can go."""
    for node in reversed(nodes):
        feeds_npu = _is_dequantize(node) and any(user in supported for user in node.users)
        if node not in constants and not feeds_npu:
            continue
        on_npu = node in supported
        latest = min(
            (levels[user] - (on_npu and user not in supported) for user in node.users if user.op != "output"),
            default=last + 1,
        )
        levels[node] = min(latest, last) if on_npu else latest
    for node in nodes:
        if producer := tuple_producer(node):
            levels[node] = levels[producer]


def _is_dequantize(node: Node) -> bool:
    return ".dequantize_" in f".{getattr(node.target, '__name__', '')}"
