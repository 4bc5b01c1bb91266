"""Groups supported nodes into the fewest acyclic partitions, in linear time.

A node's *level* is the largest number of NPU-to-CPU crossings on any path that reaches it. Levels never
fall along an edge, and a path that leaves the NPU comes back at a higher level, so the supported nodes of
one level are a partition that is on no cycle. A path with n crossings visits n + 1 runs of supported nodes,
no two of which can share a partition, so no acyclic grouping has fewer.

Any other levels that obey those two rules, within the same range, give as few. That slack is used three times: what
follows a user's cut stays behind it, ops go where the fewest bytes cross, and each node that depends on no input
moves as late as its consumers allow, which is beside them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable

from torch.fx import Graph, Node

from etnpu.exir.crossing_bytes import move_to_cheapest_levels
from etnpu.exir.graph.kinds import Kind, is_op

Predicate = Callable[[Node], bool]
USERS_CUT = "llama.fallback.default"  # The op with which ExecuTorch's model sharding splits a graph.


def find_partitions(graph: Graph, is_supported: Predicate, *, is_constant: Predicate | None = None) -> list[list[Node]]:
    """The fewest partitions that hold all supported nodes, in an order in which they can run.

    `is_supported` is asked once about each op, in graph order. A getitem of an op goes where that op goes.
    `is_constant` says which placeholders are weights; without it, all are runtime inputs.
    """
    nodes = list(graph.nodes)
    supported = supported_nodes(nodes, is_supported)
    levels = _earliest_levels(nodes, supported)
    last = max((levels[node] for node in supported), default=-1)
    constants = constant_only_nodes(nodes, is_constant)
    if last > 0:
        _keep_cuts(nodes, supported, levels, last, constants)
        move_to_cheapest_levels(nodes, supported, levels, last, constants)
    _delay(nodes, supported, levels, last, constants)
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
        levels[node] = _earliest_level(node, supported, levels)
    return levels


def _keep_cuts(
    nodes: list[Node], supported: Collection[Node], levels: dict[Node, int], last: int, constants: Collection[Node]
) -> None:
    """Raises the nodes that come after a cut to its level, as far as that adds no partition."""
    latest: dict[Node, int] = {}
    for node in reversed(nodes):
        latest[node] = _latest_level(node, supported, latest, last)
    floor = 0
    for node in nodes:
        if node.op.startswith("call_") and node not in constants:
            own_floor = 0 if tuple_producer(node) else min(floor, latest[node])
            levels[node] = max(_earliest_level(node, supported, levels), own_floor)
        if getattr(node.target, "__name__", None) == USERS_CUT:
            floor = max(floor, levels[node])


def _earliest_level(node: Node, supported: Collection[Node], levels: dict[Node, int]) -> int:
    on_cpu = node not in supported
    return max((levels[n] + (on_cpu and n in supported) for n in node.all_input_nodes), default=0)


def _latest_level(node: Node, supported: Collection[Node], levels: dict[Node, int], last: int) -> int:
    on_npu = node in supported
    users = (user for user in node.users if user.op != "output")
    return min([last + (not on_npu), *(levels[user] - (on_npu and user not in supported) for user in users)])


def _delay(
    nodes: list[Node], supported: Collection[Node], levels: dict[Node, int], last: int, constants: Collection[Node]
) -> None:
    """Moves constants, and the dequantize ops that belong to their consumers, as late as they can go."""
    for node in reversed(nodes):
        feeds_npu = is_op(node, Kind.DEQUANTIZE) and any(user in supported for user in node.users)
        if node in constants or feeds_npu:
            levels[node] = _latest_level(node, supported, levels, last)
    for node in nodes:
        if producer := tuple_producer(node):
            levels[node] = levels[producer]
