"""Removes the in-place writes to chosen storages, so that their views can be replaced by copies.

Each write becomes its out-of-place op, and an `as_strided_scatter` into the storage's latest value unless it covers
all of that. Each later read takes its view again, of that value. Every value keeps the strides it had. The rest of
the graph is left alone, which torch's own functionalization, a retrace of the whole graph, cannot offer.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from etnpu._compat.private.torch import OpOverload, is_erased, rename, schema_of
from etnpu.exir.graph.aliases import Aliases, input_sharing_memory, restrides, written_by
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.provenance import describe

aten = torch.ops.aten

FILLS_WITH_ONE_VALUE = "etnpu_fills_with_one_value"
_FILLS = (aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)


def can_functionalize(node: Node, aliases: Aliases) -> bool:
    """Whether all that share memory with `node` have one dtype, and so one unit of address, and ops write to it."""
    values = (x.meta.get("val") for x in (aliases.owner(node), *aliases.views(node)))
    is_written_by_ops = all(isinstance(write.target, OpOverload) for write in aliases.writes(node))
    return is_written_by_ops and len({value.dtype for value in values if isinstance(value, torch.Tensor)}) == 1


def is_whole(view: Node, owner: Node) -> bool:
    """Whether two tensors lie alike in their memory. Comparing symbolic sizes would add guards."""
    mine, theirs = ((v.shape, v.stride(), v.storage_offset()) for v in (view.meta["val"], owner.meta["val"]))
    return str(mine) == str(theirs)


def functionalize(graph: Graph, nodes: Iterable[Node], aliases: Aliases) -> bool:
    """Rewrites every write to the memory of `nodes`. Returns whether there was any, which outdates `aliases`."""
    owners = dict.fromkeys(aliases.owner(node) for node in nodes)
    for view in (view for owner in owners for view in aliases.views(owner) if restrides(view)):
        view.target = out_of_place(view.target) or view.target
    written = {owner for owner in owners if aliases.writes(owner)}
    for owner in written:
        if not can_functionalize(owner, aliases):
            raise ValueError(
                f"{describe(aliases.writes(owner)[0])} writes to memory that is viewed both with explicit strides "
                "and as another dtype, or from inside a branch. Call clone() first."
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
        self.renamed: set[str] = set()

    def run(self, graph: Graph) -> None:
        replaced = []
        for node in list(graph.nodes):
            targets = [x for x in written_by(node) if self.aliases.owner(x) in self.owners]
            if targets:
                if not self._copies_onto_itself(node):
                    self._write(node, targets)
                replaced.append(node)
            elif node in self.owners or self.aliases.owner(node) not in self.owners:
                for x in node.all_input_nodes:
                    node.replace_input_with(x, self._read(x, node))
        for owner, value in self.latest.items():
            if owner.op in ("placeholder", "get_attr"):
                Builder(value, before=graph.output_node()).known(owner.meta["val"], aten.copy_.default, owner, value)
        stale = {view for owner in self.owners for view in self.aliases.views(owner)}
        stale.update(replaced, self.reads.values())
        for node in reversed(graph.nodes):
            if node in stale and not node.users:
                graph.erase_node(node)
        for (view, _), read in self.reads.items():
            if is_erased(view) and not is_erased(read) and view.name not in self.renamed:
                self.renamed.add(view.name)
                read.name = view.name

    def _copies_onto_itself(self, write: Node) -> bool:
        """As the last step of `x[a:b] += y` does."""
        if write.target is not aten.copy_.default or not isinstance(source := write.args[1], Node):
            return False
        target = write.all_input_nodes[0]
        return self.aliases.owner(source) is self.aliases.owner(target) and is_whole(source, target)

    def _read(self, view: Node, user: Node) -> Node:
        """`view` as it is when `user` runs."""
        latest = self.latest.get(self.aliases.owner(view))
        if latest is None or view is self.aliases.owner(view):
            return latest or view
        base = self.aliases.bases[view]
        if view.op == "get_attr" or written_by(view) or (view.target is operator.getitem and written_by(view.args[0])):  # type: ignore[arg-type]
            return self._read(base, user)
        if (view, latest) not in self.reads:
            sources = {x: self._read(x, user) for x in view.all_input_nodes}
            self.reads[view, latest] = Builder(user).copy(view, sources)
        return self.reads[view, latest]

    def _write(self, node: Node, targets: list[Node]) -> None:
        build = Builder(node)
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._read(x, node))
        results = self._compute(node, targets, args, kwargs, build)
        for target, result in zip(targets, results):
            owner = self.aliases.owner(target)
            is_own_memory = result in build.made and not input_sharing_memory(result, result.meta["val"])
            if is_own_memory and is_whole(target, owner) and is_whole(result, owner):
                self.latest[owner] = result
                continue
            before = self.latest.get(owner, owner)
            after = build(aten.alias.default, before)  # The meta kernel refuses some views that eager can fill.
            after.target, after.args = aten.as_strided_scatter.default, (before, result, *_geometry(target, after))
            rename(after, node.name + "_write")  # An error about the write names this node.
            after.meta[FILLS_WITH_ONE_VALUE] = node.target in _FILLS
            after.meta["val"] = _like(owner.meta["val"])
            self.latest[owner] = after

    def _compute(self, node: Node, targets: list[Node], args: Any, kwargs: Any, build: Builder) -> list[Node]:
        """What `node` leaves in each of `targets`."""
        like = targets[0].meta["val"]
        size = with_size_nodes(like.shape, node)
        if node.target is aten.copy_.default:
            result = args[1]
        elif node.target in (aten.fill_.Scalar, aten.zero_.default):
            result = build(aten.full.default, size, args[1] if args[1:] else 0, dtype=like.dtype, device=like.device)
        elif node.target is aten.fill_.Tensor:
            result = args[1]
        elif len(targets) == 1 and (op := out_of_place(node.target)):
            result = build.verbatim(op, args, _keywords_for(op, node.target, len(args), kwargs))
        else:
            return self._compute_on_copies(node, targets, build)
        if result.meta["val"].dtype != like.dtype:
            result = build(aten.to.dtype, result, like.dtype)
        if str(result.meta["val"].shape) != str(like.shape):  # Comparing symbolic sizes would add guards.
            result = build(aten.expand.default, result, size)
        return [result]

    def _compute_on_copies(self, node: Node, targets: list[Node], build: Builder) -> list[Node]:
        copies = {target: build(aten.clone.default, self._read(target, node)) for target in targets}
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: copies.get(x) or self._read(x, node))
        again = build.verbatim(node.target, args, kwargs)  # type: ignore[arg-type]
        if node not in self.aliases.bases:
            node.replace_all_uses_with(again)
        elif len(targets) == 1 and isinstance(again.meta["val"], torch.Tensor):
            return [again]
        return [copies[target] for target in targets]


def _keywords_for(functional: Any, write: Any, positional: int, given: dict[str, Any]) -> dict[str, Any]:
    """Without the `out` tensor, and with the defaults that only the write has, as `bernoulli_` has for `p`."""
    values = {argument.name: argument.default_value for argument in schema_of(write).arguments} | given
    rest = schema_of(functional).arguments[positional:]
    return {each.name: values[each.name] for each in rest if each.name in given or not each.has_default_value()}


def _geometry(view: Node, before: Node) -> tuple[list[Any], list[Any], Any]:
    value = view.meta["val"]
    *numbers, offset = with_size_nodes([*value.shape, *value.stride(), value.storage_offset()], before)
    return numbers[: value.dim()], numbers[value.dim() :], offset


def _like(value: torch.Tensor) -> torch.Tensor:
    """A fake tensor with the layout of `value` and a storage of its own."""
    extent = value.storage_offset() + 1 + sum((size - 1) * step for size, step in zip(value.shape, value.stride()))
    with value.fake_mode:  # type: ignore[attr-defined]
        return value.new_empty(torch.sym_max(extent, 0)).as_strided(value.shape, value.stride(), value.storage_offset())


@functools.cache
def out_of_place(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor` and for `add.out`, or None."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [
            (argument.name, str(argument.type)) for argument in schema_of(overload).arguments if not argument.is_out
        ]

    if not isinstance(op, OpOverload) or len(schema_of(op).returns) != 1:
        return None
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    found = (x for x in overloads if signature(x) == signature(op) and not schema_of(x).is_mutable)
    return next(found, None) if schema_of(op).is_mutable else None


def has_functional_form(write: Node) -> bool:
    return write.target in (aten.copy_.default, *_FILLS) or out_of_place(write.target) is not None
