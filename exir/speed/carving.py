"""Cuts each partition out of the graph in time proportional to the partition.

For every partition exir scans the whole graph for its nodes, searches all that follows it for a cycle, sorts the
graph again and indexes the signature. These replacements give the same graph, in the same order, from local work.
"""

from __future__ import annotations

import collections
import copy
import heapq
import operator
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import GraphModule, Node
from torch.fx.passes.utils import fuser_utils

from etnpu._compat.private.exir import fix_output_node, sort_in_place
from etnpu._compat.private.torch import FakeTensor, set_signature
from etnpu.exir.speed.gate import Function, Gate


def descendants_before(sources: Iterable[Node], limit: Node) -> set[Node]:
    """The nodes before `limit` that depend on `sources`. In a sorted graph no path to them passes `limit`."""
    found: set[Node] = set()
    stack = list(sources)
    while stack:
        for user in stack.pop().users:
            if user not in found and user < limit:
                found.add(user)
                stack.append(user)
    return found


def is_convex(partition: list[Node]) -> bool:
    """Whether no path leaves the partition and comes back."""
    members = set(partition)
    outside = descendants_before(members, max(members)) - members
    return all(members.isdisjoint(node.users) for node in outside)


def carve(module: GraphModule, nodes: list[Node], tag: str) -> tuple[GraphModule, Node]:
    """Replaces `nodes` by a call to a new submodule that returns a list. Gives the submodule and the call."""
    nodes = fuser_utils.topo_sort(nodes)
    submodule, inputs, outputs = fuser_utils.fuse_as_graphmodule(module, nodes, f"fused_{tag}")
    fix_output_node(submodule)
    submodule.recompile()
    last_output = max(outputs, default=None)
    fuser_utils.insert_subgm(module, submodule, inputs, outputs, last_output)
    call: Node = last_output.next  # type: ignore[union-attr]
    if len(outputs) == 1 and isinstance(outputs[0].meta["val"], FakeTensor):
        with module.graph.inserting_after(call):
            item = module.graph.call_function(operator.getitem, (None, 0))
        call.replace_all_uses_with(item, propagate_meta=True)
        item.update_arg(0, call)
    for user in call.users:
        for key in ("nn_module_stack", "source_fn_stack"):
            user.meta.pop(key, None)
    fuser_utils.erase_nodes(module, nodes)
    _move_dependents_after(call)
    return submodule, call


def _move_dependents_after(call: Node) -> None:
    """A stable topological sort of a graph in which only the users of `call` and of its items can be too early."""
    if any(source > call for source in call.all_input_nodes):  # The input of a member that leads to no output.
        sort_in_place(call.graph)
        return
    items = set()
    following = call.next
    while following.target is operator.getitem and following.args[0] is call:
        items.add(following)
        following = following.next
    unplaced = sorted(items | descendants_before([call, *items], call))
    rank = {node: index for index, node in enumerate(unplaced)}
    waiting = {node: sum(source in rank for source in node.all_input_nodes) for node in unplaced}
    ready = [rank[node] for node in unplaced if not waiting[node]]
    while ready:
        node = unplaced[heapq.heappop(ready)]
        following.prepend(node)
        for user in node.users:
            if user in rank:
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready, rank[user])


class Index:
    """One graph's nodes by tag and its program's inputs by name, gathered before the first cut."""

    def __init__(self, module: GraphModule, program: ExportedProgram) -> None:
        self._inputs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        self._tagged: dict[str, list[Node]] = collections.defaultdict(list)
        for node in module.graph.nodes:
            self._tagged[node.meta.get("delegation_tag", "")].append(node)

    def nodes_with_tag(self, stock: Function, _module: GraphModule, tag: str, program: ExportedProgram) -> list[Node]:
        nodes = sorted(self._tagged.pop(tag, []))  # Earlier cuts can have moved them.
        constants = [node for node in nodes if node.op == "placeholder"]
        return stock(SimpleNamespace(graph=SimpleNamespace(nodes=nodes)), tag, self._narrowed(program, constants))

    def create_program(self, stock: Function, submodule: GraphModule, program: ExportedProgram, *args: Any) -> Any:
        return stock(submodule, self._narrowed(program, submodule.graph.find_nodes(op="placeholder")), *args)

    def _narrowed(self, program: ExportedProgram, nodes: list[Node]) -> ExportedProgram:
        specs = [self._inputs[node.name] for node in nodes if node.name in self._inputs]
        narrowed = copy.copy(program)
        set_signature(narrowed, ExportGraphSignature(specs, program.graph_signature.output_specs))
        return narrowed


def indexed(gate: Gate[Index], stock: Function) -> Function:
    def create_partitions(module: GraphModule, result: Any, program: ExportedProgram, is_submodule: bool) -> Any:
        with gate.holding(Index(module, program)):
            return stock(module, result, program, is_submodule)

    return create_partitions
