"""Which nodes of an ATen graph share memory, and which nodes write to it."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import defaultdict
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from etnpu._compat.private.exir import hop_written_operands
from etnpu._compat.private.torch import (
    HigherOrderOperator,
    OpOverload,
    can_decompose,
    detect_fake_mode,
    schema_of,
    tree_leaves,
)
from etnpu.exir.graph.arguments import arguments
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten

# These can return their input, or a view of it, though their schemas do not say so.
_VIEW_EACH_INPUT = {aten.atleast_1d, aten.atleast_2d, aten.atleast_3d, aten.broadcast_tensors, aten.meshgrid}
_UNDECLARED_VIEWS = {
    *(aten._unsafe_view, aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.type_as, aten.einsum),
    *_VIEW_EACH_INPUT,
}
_UPDATE_STATISTICS = {aten.batch_norm, aten.native_batch_norm, aten.instance_norm}  # Their schemas hide this.


def written_by(node: Node) -> list[Node]:
    """The tensors whose elements `node` overwrites."""
    if isinstance(node.target, HigherOrderOperator):
        return hop_written_operands(node.graph.owning_module, node)
    if not isinstance(node.target, OpOverload):
        return []
    if node.target.overloadpacket in _UPDATE_STATISTICS:
        given = arguments(node)
        updates = given.get("training") or given.get("use_input_stats")
        return [given[name] for name in ("running_mean", "running_var") if updates and given[name] is not None]
    if not schema_of(node.target).is_mutable or restrides(node):
        return []
    given = arguments(node)
    written = [given[a.name] for a in schema_of(node.target).arguments if a.alias_info and a.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Node)]


def is_written_back(node: Node) -> bool:
    """Whether a `copy_` gives `node` a new value, as it does to state and inputs at the end of a functional graph."""
    return any(user.target is aten.copy_.default and user.args[0] is node for user in node.users)


def stored_values(module: GraphModule, program: ExportedProgram | None = None) -> Stored:
    """As `Stored`, which also sees in-place ops, in the module and in the earlier form of it that `program` has."""

    def key(node: Node) -> tuple[str, Any]:
        return node.op, node.target if node.op == "get_attr" else node.name

    @functools.cache
    def written() -> set[tuple[str, Any]]:
        found: set[tuple[str, Any]] = set()
        for graph in {module.graph, (program or module).graph}:
            if targets := [target for node in graph.nodes for target in written_by(node)]:
                aliases = Aliases(graph, for_any_strides=True)
                for owner in set(map(aliases.owner, targets)):
                    found.update(map(key, (owner, *aliases.views(owner))))
        return found

    return Stored(module, program, lambda node: key(node) in written())


def restrides(node: Node) -> bool:
    """Whether `node` changes a tensor's sizes or strides in place, as `t_` does."""
    return isinstance(node.target, OpOverload) and torch.Tag.inplace_view in node.target.tags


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
    `reshape` and its kind copy or not by their input's strides. `for_any_strides` counts them all as views.
    """

    def __init__(self, graph: Graph, *, for_any_strides: bool = False) -> None:
        self._for_any_strides = for_any_strides
        self.bases: dict[Node, Node] = {}
        self._owners: dict[Node, Node] = {}
        self._views: dict[Node, list[Node]] = defaultdict(list)
        self._writes: dict[Node, list[Node]] = defaultdict(list)
        attributes: dict[Any, Node] = {}
        for node in graph.nodes:
            base = attributes.setdefault(node.target, node) if node.op == "get_attr" else self._base(node)
            if base is not None and base is not node:
                if not for_any_strides:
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

    def is_only_written_back(self, owner: Node) -> bool:
        """Whether the one write to `owner` is a `copy_` of its final value, after every read."""
        write, *others = self.writes(owner)
        users = (user for view in (owner, *self.views(owner)) for user in view.users)
        return not others and write.target is aten.copy_.default and write.args[0] is owner and max(users) is write

    def _base_of_item(self, results: Node, index: Any) -> Node | None:
        if results not in self.bases:
            return None
        if getattr(results.target, "overloadpacket", None) in _VIEW_EACH_INPUT:
            return tree_leaves(results.args[0])[index]
        return outs[index] if len(outs := written_by(results)) > 1 else results

    def _base(self, node: Node) -> Node | None:
        if node.target is operator.getitem:
            return self._base_of_item(node.all_input_nodes[0], node.args[1])
        if not isinstance(node.target, OpOverload) or not node.all_input_nodes:
            return None
        declared = any(result.alias_info for result in schema_of(node.target).returns)
        if declared and schema_of(node.target).is_mutable:
            return (written_by(node) or node.all_input_nodes)[0]
        suspect = declared or node.target.overloadpacket in _UNDECLARED_VIEWS
        if not suspect and input_sharing_memory(node, node.meta.get("val")) is None:
            return None
        if self._for_any_strides or (declared and not can_decompose(node.target)):
            return node.all_input_nodes[0]
        # Recorded values cannot settle it: loading a saved program gives each its own storage, and some passes
        # give several nodes one value.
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
