"""Which nodes of an ATen graph share memory, and which nodes write to it."""

from __future__ import annotations

import contextlib
import operator
from collections import defaultdict
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from etnpu.backends.transforms.rewrite.emitter import arguments

# These can return their input, or a view of it, though their schemas do not say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "dropout", "feature_dropout", "alpha_dropout", "type_as", "einsum"}


def written_by(node: Node) -> list[Node]:
    """The tensors whose elements `node` overwrites."""
    if not isinstance(node.target, torch._ops.OpOverload) or not node.target._schema.is_mutable or restrides(node):
        return []
    given = arguments(node)
    written = [given[a.name] for a in node.target._schema.arguments if a.alias_info and a.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Node)]


def restrides(node: Node) -> bool:
    """Whether `node` changes a tensor's sizes or strides in place, as `t_` does."""
    return isinstance(node.target, torch._ops.OpOverload) and torch.Tag.inplace_view in node.target.tags


def recompute(node: Node) -> Any:
    """The fake value of `node`, computed afresh from those of its inputs."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    mode = detect_fake_mode([x.meta["val"] for x in node.all_input_nodes])
    with mode or contextlib.nullcontext():
        if restrides(node):
            args = (node.all_input_nodes[0].meta["val"].detach(), *args[1:])
        return node.target(*args, **kwargs)  # type: ignore[operator]


def input_sharing_memory(node: Node, value: Any) -> Node | None:
    storages = _storages(value)
    return next((x for x in node.all_input_nodes if storages & _storages(x.meta.get("val"))), None)


class Aliases:
    """A snapshot of the graph. The owner of a node is the node that allocated its memory.

    Taking it also restores the storage offsets of views, which saving a program drops.
    """

    def __init__(self, graph: Graph) -> None:
        self.bases: dict[Node, Node] = {}
        self._owners: dict[Node, Node] = {}
        self._views: dict[Node, list[Node]] = defaultdict(list)
        self._writes: dict[Node, list[Node]] = defaultdict(list)
        attributes: dict[Any, Node] = {}
        for node in graph.nodes:
            base = attributes.setdefault(node.target, node) if node.op == "get_attr" else self._base(node)
            if base is not None and base is not node:
                _restore_offset(node)
                self.bases[node] = base
                self._owners[node] = self.owner(base)
                self._views[self.owner(base)].append(node)
            for written in written_by(node):
                self._writes[self.owner(written)].append(node)

    def owner(self, node: Node) -> Node:
        return self._owners.get(node, node)

    def views(self, node: Node) -> list[Node]:
        """All that share memory with `node`, but for its owner, in graph order."""
        return self._views.get(self.owner(node), [])

    def writes(self, node: Node) -> list[Node]:
        """The nodes that write to the memory of `node`, in graph order."""
        return self._writes.get(self.owner(node), [])

    def is_written_from(self, node: Node, start: Node) -> bool:
        """Whether `start` or a later node writes to the memory of `node`."""
        return any(not write < start for write in self.writes(node)[-1:])

    def _base(self, node: Node) -> Node | None:
        if node.target is operator.getitem:
            results = node.all_input_nodes[0]
            if results in self.bases and len(outs := written_by(results)) > 1:
                return outs[node.args[1]]  # type: ignore[index]
            return results if results in self.bases else None
        if not isinstance(node.target, torch._ops.OpOverload) or not node.all_input_nodes:
            return None
        declared = any(result.alias_info for result in node.target._schema.returns)
        if declared and node.target._schema.is_mutable:
            return (written_by(node) or node.all_input_nodes)[0]
        suspect = declared or node.target.overloadpacket.__name__ in _UNDECLARED_VIEWS
        if not suspect and input_sharing_memory(node, node.meta.get("val")) is None:
            return None
        if declared and not node.target._can_decompose():
            return node.all_input_nodes[0]
        # `reshape` and its kind copy or not by their input's strides. Recorded values cannot settle it:
        # loading a saved program gives each its own storage, and some passes give several nodes one value.
        if all("val" in x.meta for x in node.all_input_nodes):
            return input_sharing_memory(node, recompute(node))
        return None


def _restore_offset(view: Node) -> None:
    has_values = view.op == "call_function" and all("val" in x.meta for x in (view, *view.all_input_nodes))
    if has_values and not view.meta.get("unbacked_bindings") and not input_sharing_memory(view, view.meta["val"]):
        view.meta["val"] = recompute(view)


def _storages(value: Any) -> set[StorageWeakRef]:
    tensors = (x for x in tree_leaves(value) if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    return {StorageWeakRef(x.untyped_storage()) for x in tensors}
