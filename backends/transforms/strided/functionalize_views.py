"""Removes the in-place writes to chosen storages, so that their views can be replaced by copies.

Each write becomes its out-of-place op and an `as_strided_scatter` into the storage's latest value, and each
later read becomes an `as_strided` of that value. Every value keeps the strides it had. The rest of the graph
is left alone, which torch's own functionalization, a retrace of the whole graph, cannot offer.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from etnpu.backends.transforms.rewrite.aliases import Aliases, restrides, written_by
from etnpu.backends.transforms.rewrite.emitter import Emitter
from etnpu.exir.program.provenance import describe, inherit

aten = torch.ops.aten

FILLS_WITH_ONE_VALUE = "etnpu_fills_with_one_value"
_FILLS = (aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)


def can_functionalize(node: Node, aliases: Aliases) -> bool:
    """Whether all that share memory with `node` have one dtype, and so one unit of address."""
    values = (x.meta.get("val") for x in (aliases.owner(node), *aliases.views(node)))
    return len({value.dtype for value in values if isinstance(value, torch.Tensor)}) == 1


def functionalize(graph: Graph, nodes: Iterable[Node], aliases: Aliases) -> bool:
    """Rewrites every write to the memory of `nodes`. Returns whether there was any, which outdates `aliases`."""
    owners = dict.fromkeys(aliases.owner(node) for node in nodes)
    for view in (view for owner in owners for view in aliases.views(owner) if restrides(view)):
        view.target = _out_of_place(view.target) or view.target
    written = {owner for owner in owners if aliases.writes(owner)}
    for owner in written:
        if not can_functionalize(owner, aliases):
            raise ValueError(
                f"{describe(aliases.writes(owner)[0])} writes to memory that is viewed both with explicit strides "
                "and as another dtype. Call clone() before changing the dtype."
            )
    if written:
        _Functionalizer(aliases, written).run(graph)
    return bool(written)


def with_size_nodes(values: Iterable[Any], before: Node) -> list[Any]:
    """`values` as arguments: a node computes each one that is symbolic."""
    values = list(values)
    if all(isinstance(value, int) for value in values):
        return values
    with before.graph.inserting_before(before):
        return before.graph.materialize_symints(values)


class _Functionalizer:
    def __init__(self, aliases: Aliases, owners: set[Node]) -> None:
        self.aliases, self.owners = aliases, owners
        self.latest: dict[Node, Node] = {}  # by owner, from its first write on
        self.reads: dict[tuple[Node, Node], Node] = {}  # by view and latest value

    def run(self, graph: Graph) -> None:
        replaced = []
        for node in list(graph.nodes):
            targets = [x for x in written_by(node) if self.aliases.owner(x) in self.owners]
            if targets:
                self._write(node, targets)
                replaced.append(node)
            elif self.aliases.owner(node) not in self.owners:
                for x in node.all_input_nodes:
                    node.replace_input_with(x, self._read(x, node))
        for owner, value in self.latest.items():
            if owner.op in ("placeholder", "get_attr"):
                with graph.inserting_before(graph.output_node()):
                    write_back = graph.call_function(aten.copy_.default, (owner, value))
                inherit(write_back, value)
                write_back.meta["val"] = owner.meta["val"]
        stale = {view for owner in self.owners for view in self.aliases.views(owner)}.union(replaced)
        for node in reversed(graph.nodes):
            if node in stale and not node.users:
                graph.erase_node(node)

    def _read(self, view: Node, user: Node) -> Node:
        latest = self.latest.get(self.aliases.owner(view))
        if latest is None:
            return view
        if view is self.aliases.owner(view):
            return latest
        if (view, latest) not in self.reads:
            # An error about the view must name the line that made it.
            emit = Emitter(view if view.op == "call_function" else latest)
            read = emit(aten.as_strided.default, latest, *_geometry(view, user))
            user.prepend(read)
            self.reads[view, latest] = read
        return self.reads[view, latest]

    def _write(self, node: Node, targets: list[Node]) -> None:
        emit = Emitter(node)
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._read(x, node))
        results = self._compute(node, targets, args, kwargs, emit)
        for target, result in zip(targets, results):
            owner = self.aliases.owner(target)
            before = self.latest.get(owner, owner)
            after = emit(aten.alias.default, before)  # The meta kernel refuses some views that eager can fill.
            after.target, after.args = aten.as_strided_scatter.default, (before, result, *_geometry(target, after))
            after._rename(node.name + "_write")  # An error about the write names this node.
            after.meta[FILLS_WITH_ONE_VALUE] = node.target in _FILLS
            after.meta["val"] = _like(owner.meta["val"])
            self.latest[owner] = after

    def _compute(self, node: Node, targets: list[Node], args: Any, kwargs: Any, emit: Emitter) -> list[Node]:
        """What `node` leaves in each of `targets`."""
        like = targets[0].meta["val"]
        size = with_size_nodes(like.shape, node)
        if node.target is aten.copy_.default:
            result = args[1]
        elif node.target in (aten.fill_.Scalar, aten.zero_.default):
            result = emit(aten.full.default, size, args[1] if args[1:] else 0, dtype=like.dtype, device=like.device)
        elif node.target is aten.fill_.Tensor:
            result = args[1]
        elif targets == list(node.args[:1]) and (op := _out_of_place(node.target)):
            result = emit(op, *args, **kwargs)
        else:
            return self._compute_on_copies(node, targets, emit)
        if result.meta["val"].dtype != like.dtype:
            result = emit(aten.to.dtype, result, like.dtype)
        if str(result.meta["val"].shape) != str(like.shape):  # Comparing symbolic sizes would add guards.
            result = emit(aten.expand.default, result, size)
        return [result]

    def _compute_on_copies(self, node: Node, targets: list[Node], emit: Emitter) -> list[Node]:
        copies = {target: emit(aten.clone.default, self._read(target, node)) for target in targets}
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: copies.get(x) or self._read(x, node))
        again = emit(node.target, *args, **kwargs)  # type: ignore[arg-type]
        if node not in self.aliases.bases:
            node.replace_all_uses_with(again)
        elif len(targets) == 1 and isinstance(again.meta["val"], torch.Tensor):
            return [again]
        return [copies[target] for target in targets]


def _geometry(view: Node, before: Node) -> tuple[list[Any], list[Any], Any]:
    value = view.meta["val"]
    *numbers, offset = with_size_nodes([*value.shape, *value.stride(), value.storage_offset()], before)
    return numbers[: value.dim()], numbers[value.dim() :], offset


def _like(value: torch.Tensor) -> torch.Tensor:
    """A fake tensor with the layout of `value` and a storage of its own."""
    extent = value.storage_offset() + 1 + sum((size - 1) * step for size, step in zip(value.shape, value.stride()))
    with value.fake_mode:  # type: ignore[attr-defined]
        return value.new_empty(extent).as_strided(value.shape, value.stride(), value.storage_offset())


def _out_of_place(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`, or None."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((x for x in overloads if signature(x) == signature(op) and not x._schema.is_mutable), None)
