"""Finds the state that adds up from call to call, and the values that grow with it. No few samples show their range."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from etnpu.exir.graph.aliases import Aliases
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op, is_float_tensor, tensors_of
from etnpu.exir.graph.stored import Stored

_KEEPS = Kind.RESHAPE | Kind.PERMUTE | Kind.EXPAND | Kind.COPY | Kind.CAST
_ADDS = {"add", "sub", "addcmul", "addmm", "baddbmm", "index_add", "scatter_add"}
_CHOOSES = {"where", "masked_fill", "clamp", "clamp_min", "maximum", "relu"}
_BOUNDED = {
    "sigmoid",
    "tanh",
    "softmax",
    "_softmax",
    "sin",
    "cos",
    "erf",
    "layer_norm",
    "rms_norm",
    "group_norm",
    "sign",
}


class _Share(NamedTuple):
    """How much of the old state is in a value, and whether anything was added to it."""

    gain: float
    has_grown: bool


def sums(module: GraphModule, stored: Stored, least_gain: float) -> dict[Node, list[Node]]:
    """The state of which each call keeps at least `least_gain` and adds more, with the ops that do that."""
    aliases, found = Aliases(module.graph), {}
    for state in filter(stored.is_state, module.graph.nodes):
        shares = {state: _Share(1, False)}
        for node in _downstream(state, shares):
            if share := _share(Op(node, stored), shares, is_view=aliases.owner(node) is state):
                shares[node] = share
        writes = [each for each in aliases.writes(state) if each in shares and shares[each].has_grown]
        if pending := [each for each in writes if shares[each].gain >= least_gain]:
            for node in pending:
                pending += [each for each in node.all_input_nodes if each in shares and each not in pending]
            found[state] = [node for node in pending if node.op == "call_function"]
    return found


def _downstream(start: Node, reached: Collection[Node]) -> Iterator[Node]:
    """In graph order, the readers of `reached`, which may grow meanwhile."""
    waiting, seen = sorted(start.users), set(start.users)
    while waiting:
        yield (node := heapq.heappop(waiting))
        for user in (user for user in node.users if node in reached and user not in seen):
            seen.add(user)
            heapq.heappush(waiting, user)


def _share(op: Op, shares: dict[Node, _Share], *, is_view: bool) -> _Share | None:
    name, first = op.base_name, shares.get(op.source.node) if op.aten else None
    if name == "copy":
        return shares.get(op["src"])
    if op.is_(_KEEPS) or (op.is_(Kind.SLICE) and is_view):
        return first
    if name == "lerp" and first and (weight := op.number("weight")) is not None:
        return _Share(first.gain * (1 - weight), True)
    if name in _ADDS or (op.aten and op.get("accumulate")):
        addends = op.args[:2] if name in ("add", "sub") else op.args[:1]
        gains = [shares[each].gain for each in addends if isinstance(each, Node) and each in shares]
        return _Share(max(gains), True) if gains else None
    carried = [shares[each] for each in op.node.all_input_nodes if each in shares]
    if name == "mul" and len(carried) == 1:
        other = next((each for each in op.args[:2] if not (isinstance(each, Node) and each in shares)), None)
        factor = Op(other, op.stored).constant if isinstance(other, Node) else other
        return (
            None
            if factor is None
            else carried[0]._replace(gain=carried[0].gain * float(torch.as_tensor(factor).abs().max()))
        )
    return max(carried) if name in _CHOOSES else None


def growing(module: GraphModule, state: Collection[Node], but: Collection[Node]) -> tuple[set[Node], set[Node]]:
    """The ops that read a growing float or make one: those before any layer, and the others."""
    aliases = Aliases(module.graph)
    grows, after_layers, readers = set(state), set[Node](), set[Node]()
    for op in map(Op, module.graph.nodes):
        sources = [each for each in op.node.all_input_nodes if each in grows]
        if op.node.op != "call_function" or not sources or op.node in but or not tensors_of(op.node):
            continue
        if any(map(is_float_tensor, (op.node, *sources))):
            readers.add(op.node)
        is_layer = not op.is_(Kind.POINTWISE | Kind.MOVE | Kind.REDUCE | _KEEPS) and aliases.owner(op.node) not in state
        if is_layer or not after_layers.isdisjoint(sources):
            after_layers.add(op.node)
        is_ratio = op.base_name == "div" and op["other"] in sources
        is_position = op.is_(Kind.LOOKUP) or op.base_name in ("index_copy", "index_put", "remainder", "fmod", "scatter")
        if is_position and not any(map(is_float_tensor, sources)):
            readers.discard(op.node)
        elif not (is_ratio or op.base_name in _BOUNDED or op.dtype == torch.bool or op.base_name.startswith("arg")):
            grows.add(op.node)
    return readers - after_layers, readers & after_layers
