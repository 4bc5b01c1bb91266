"""Turns in-place scatters into functional ones, so that they can be annotated and rewritten."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from etnpu.backends.qualcomm._passes.matching import mutates, viewed
from etnpu.backends.transforms.rewrite.emitter import Emitter

aten = torch.ops.aten

_FUNCTIONAL: dict[Any, Any] = {
    aten.scatter_.src: aten.scatter.src,
    aten.scatter_.value: aten.scatter.value,
    aten.scatter_.reduce: aten.scatter.reduce,
    aten.scatter_.value_reduce: aten.scatter.value_reduce,
    aten.scatter_add_.default: aten.scatter_add.default,
    aten.scatter_reduce_.two: aten.scatter_reduce.two,
}


def functionalize_scatters(graph: Graph) -> bool:
    """The result is copied back only where the caller, the module or another view can see the memory."""
    if not any(graph.find_nodes(op="call_function", target=op) for op in _FUNCTIONAL):
        return False
    position = {node: at for at, node in enumerate(graph.nodes)}
    memory: dict[Node, Node] = {}
    last_write: dict[Node, int] = {}
    last_read: dict[Node, float] = defaultdict(float)  # through the views made so far
    is_seen: dict[Node, bool] = {}
    for node in position:
        base = viewed(node)
        root = memory[node] = memory[base] if base else node
        if node.target in _FUNCTIONAL:
            is_seen[node] = root.op != "call_function" or last_read[root] > position[node]
        if mutates(node):
            last_write[root] = position[node]
        last_read[root] = max([last_read[root], *(position[user] for user in node.users)])

    for node, seen in is_seen.items():
        emit = Emitter(node)
        result = emit(_FUNCTIONAL[node.target], *node.args, **node.kwargs)
        if seen:
            written = emit(aten.copy_.default, node.args[0], result)
            if last_write[memory[node]] > position[node]:
                result = written
        emit.replace_with(result)
    return True
