"""Nodes that compute nothing once lowered to TOSA: Q, DQ, clones, reshapes and the like."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torch.fx import Node

from etnpu._compat.private.arm import computes_nothing


def find_idle_nodes(nodes: list[Node], regions: Iterable[set[Node]]) -> set[Node]:
    """Those of `nodes` that only pass on a value from elsewhere. A region is idle as a whole or not at all."""
    members = set(nodes)
    free = {node for region in regions if computes_nothing(region) for node in region}
    idle: set[Node] = set()
    for node in nodes:
        if node in free and all(source in idle or source not in members for source in node.all_input_nodes):
            idle.add(node)
    return idle


def idle_before_cpu(idle: list[Node], members: Collection[Node]) -> set[Node]:
    """The idle nodes whose value reaches a CPU op."""
    found: set[Node] = set()
    for node in reversed(idle):
        if any(user in found or (user not in members and user.op != "output") for user in node.users):
            found.add(node)
    return found


def find_wires(partition: list[Node]) -> set[Node]:
    """The nodes by which a partition returns one of its inputs unchanged, which Vela refuses to compile."""
    members = set(partition)
    inputs: dict[Node, Node] = {}  # the input of the partition that each node passes on
    for node in partition:
        if computes_nothing([node]):
            source = node.all_input_nodes[0]
            if source in inputs or source not in members:
                inputs[node] = inputs.get(source, source)
    wires: set[Node] = set()
    for node in reversed(inputs):
        leaves = any(user in wires or user not in members for user in node.users)
        if leaves and (wires.issuperset(node.users) or _is_same_tensor_type(node, inputs[node])):
            wires.add(node)
    return wires


def _is_same_tensor_type(first: Node, second: Node) -> bool:
    a, b = first.meta["val"], second.meta["val"]
    return a.dtype == b.dtype and str(a.shape) == str(b.shape)  # Comparing symbolic sizes would add a guard.
