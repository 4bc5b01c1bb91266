"""Finds the nodes of an ATen graph whose values are the same on every run.

The graph need not be functional. Nodes that share memory which an op writes form one group, and a group is constant
only as a whole: when it holds no state of the module, and everything written into it is constant.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from networkx.utils import UnionFind
from torch.fx import GraphModule, Node

from etnpu._compat.private.exir import WRAPPER_HOPS
from etnpu._compat.private.torch import OpOverload, tree_leaves
from etnpu.exir.graph.aliases import Aliases, written_by
from etnpu.exir.graph.arguments import arguments
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import is_static

aten = torch.ops.aten

# The operand of which an op reads only the shape and data type.
_SHAPE_OPERAND = {
    **dict.fromkeys((aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like, aten.fill, aten.zero), 0),
    **dict.fromkeys((aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty), 0),
    **dict.fromkeys((aten.expand_as, aten.view_as, aten.reshape_as, aten.type_as), 1),
}
_LARGEST_INTERMEDIATE = 1 << 30


@dataclass(frozen=True)
class Constants:
    sources: Mapping[Node, Any]  # Weights, literal tensors and the bodies of no_grad or autocast regions.
    computed: Mapping[Node, None]  # In graph order.
    written_with: Mapping[Node, Collection[Node]]  # For a node whose memory is written, its group.
    last_write: Mapping[Node, Node]

    def __contains__(self, node: Node) -> bool:
        return node in self.computed or node in self.sources


def find_constants(
    module: GraphModule, sources: Mapping[Node, torch.Tensor], varying: Collection[Node] = ()
) -> Constants:
    """`sources` gives the tensors that only this graph could change. `varying` nodes count as inputs."""
    known: dict[Node, Any] = {**sources, **_pure_regions(module)}
    groups, last_write = written_groups(module, sources)
    known = {node: value for node, value in known.items() if node not in groups}
    computed: dict[Node, None] = {}
    for node in module.graph.nodes:
        reads_constants = node.op == "call_function" and all(n in known or n in computed for n in value_inputs(node))
        if reads_constants and node not in varying and _can_evaluate(node, known):
            computed[node] = None

    pending = [node for node in groups if node not in computed]
    settled: set[int] = set()
    while pending:
        node = pending.pop()
        affected = [user for user in node.users if user in computed and node in value_inputs(user)]
        if node in groups and id(groups[node]) not in settled:
            settled.add(id(groups[node]))
            affected.extend(groups[node])
        for other in affected:
            if other in computed:
                del computed[other]
                pending.append(other)
    return Constants(known, computed, groups, last_write)


def value_inputs(node: Node) -> list[Node]:
    """The inputs whose elements `node` reads."""
    at = _SHAPE_OPERAND.get(_packet(node))
    if at is None or at >= len(node.args) or not is_static(node.args[at].meta.get("val")):  # type: ignore[union-attr]
        return node.all_input_nodes
    return [n for n in tree_leaves((node.args[:at], node.args[at + 1 :], dict(node.kwargs))) if isinstance(n, Node)]


def size_in_bytes(node: Node) -> int:
    return sum(v.numel() * v.element_size() for v in tree_leaves(node.meta.get("val")) if is_static(v))


def written_groups(
    module: GraphModule, tensors: Mapping[Node, torch.Tensor]
) -> tuple[dict[Node, set[Node]], dict[Node, Node]]:
    """For each node whose memory is written: the nodes that may share that memory, and the last to write it."""
    writers = {node: written for node in module.graph.nodes if (written := written_by(node))}
    if not writers:
        return {}, {}
    memory, aliases = UnionFind(), Aliases(module.graph, for_any_strides=True)  # Folding changes strides.
    for node in module.graph.nodes:
        memory.union(node, aliases.owner(node), *writers.get(node, ()))
    for node, tensor in tensors.items():
        memory.union(node, tensor.untyped_storage().data_ptr())
    last_writer = {memory[node]: node for node in writers}
    members: dict[Any, set[Node]] = {root: set() for root in last_writer}
    written = [node for node in module.graph.nodes if memory[node] in members]
    for node in written:
        members[memory[node]].add(node)
    return {n: members[memory[n]] for n in written}, {n: last_writer[memory[n]] for n in written}


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _pure_regions(module: GraphModule) -> dict[Node, GraphModule]:
    """The bodies of no_grad and autocast regions that hold only ops which could be folded."""
    regions = {}
    for wrapper in WRAPPER_HOPS:
        for call in module.graph.find_nodes(op="call_function", target=wrapper):
            name = next(n for n in call.all_input_nodes if n.op == "get_attr")
            body = module.get_submodule(name.target)
            nested = _pure_regions(body)  # type: ignore[arg-type]
            nodes = (n for n in body.graph.nodes if n.op not in ("placeholder", "output"))  # type: ignore[union-attr]
            if all(n in nested or (n.op == "call_function" and _can_evaluate(n, {})) for n in nodes):
                regions[name] = body
    return regions  # type: ignore[return-value]


def _can_evaluate(node: Node, sources: Collection[Node]) -> bool:
    values = tree_leaves(node.meta.get("val"))
    if not all(value is None or is_static(value) for value in values) or size_in_bytes(node) > _LARGEST_INTERMEDIATE:
        return False
    if node.target is operator.getitem or node.target in WRAPPER_HOPS:
        return True
    if not isinstance(node.target, OpOverload):
        return False
    if is_op(node, Kind.QUANTIZE):  # Leaves integers and a dequantize, as `convert_pt2e` does for weights.
        return node.args[0] not in sources
    # Other namespaces hold dequantize, and custom ops, which may have effects or state.
    return node.target.namespace in ("aten", "prims") and not _is_random(node) and node.target != aten._print.default


def _is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in node.target.tags:  # type: ignore[union-attr]
        return False
    named = arguments(node)
    return not (named.get("train") is False or named.get("dropout_p") == 0)
