"""Keeps state in the form in which the NPU reads it: as codes or fp16, and in its reader's order.

No value changes, since a delegate would convert the state in the same way in each call. State that the CPU computes
with stays as it is.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import statistics
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, cast

import torch
from executorch.exir import EdgeProgramManager
from executorch.exir.delegate import executorch_call_delegate
from networkx.utils import UnionFind
from torch.fx import Node

from etnpu._compat.private.exir import programs_of, set_programs
from etnpu.exir.backend.backend import Backend
from etnpu.exir.backend.compiling import compile_again, putting_off
from etnpu.exir.backend.lowering import Lower
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op, set_value, shape_of
from etnpu.exir.graph.stored import Stored
from etnpu.exir.passes.boundaries import BoundaryEditor, in_fewest_bits, is_delegate_result
from etnpu.exir.state.buffers import Buffer, buffers, is_stateful, results, set_results
from etnpu.exir.state.row_writes import WRITE_ROWS, row_writes, rows_shape


@dataclasses.dataclass
class _Holder:
    """One method's share in some state."""

    editor: BoundaryEditor
    buffer: Buffer

    @functools.cached_property
    def store(self) -> Node | None:
        return next((user for user in self.buffer.node.users if user.target is WRITE_ROWS), None)

    @functools.cached_property
    def readers(self) -> list[Node]:
        return [user for user in self.buffer.node.users if user is not self.store and user.op != "output"]

    @functools.cached_property
    def new_values(self) -> list[Node]:
        """Its new rows, or its whole new value."""
        if self.store:
            return [write.rows for write in row_writes(self.store)[self.buffer.node]]
        return [new] if (new := self.buffer.new_value) and new is not self.buffer.node else []

    def is_private(self) -> bool:
        """Whether its values go nowhere but to its readers and into itself."""
        pairs = results(self.editor.program)
        mine = {self.buffer.node, self.buffer.new_value, *self.new_values}
        if any(value in mine and spec.target != self.buffer.name for spec, value in pairs if isinstance(value, Node)):
            return False
        stored = [write.rows for writes in row_writes(self.store).values() for write in writes] if self.store else []
        if self.buffer.node in stored or any(stored.count(rows) > 1 for rows in self.new_values):
            return False
        return all(
            len(new.users) == 1
            for new in (*self.new_values, self.buffer.new_value)
            if new and new is not self.buffer.node
        )

    def is_only_in_delegates(self) -> bool:
        is_read_there = all(reader.target is executorch_call_delegate for reader in self.readers)
        return is_read_there and all(map(is_delegate_result, self.new_values))

    def encodings(self) -> list[Encoding | None]:
        read = (self.editor.encoding_for(reader, self.buffer.node) for reader in self.readers)
        return [*read, *map(self.editor.encoding_from, self.new_values)]

    def orders(self) -> Iterator[tuple[int, ...]]:
        return (order for reader in self.readers for order in _orders(self.editor.inside(reader, self.buffer.node)))

    def convert(self, first_value: torch.Tensor, order: tuple[int, ...] | None, *, has_codes: bool) -> None:
        editor, node, store, new_values = self.editor, self.buffer.node, self.store, self.new_values
        writes, output = row_writes(store)[node] if store else [], editor.program.graph.output_node()
        shapes = [rows_shape(node.meta["val"], each.dim, each.index.meta["val"]) for each in writes] or [
            node.meta["val"].shape
        ]
        with _unread_by(output), _unread_by(store):  # They take whatever type they are given.
            if order:
                editor.take_permuted(node, order)
                for new, shape in zip(new_values, shapes):
                    editor.return_permuted(new, shape, order)
            if has_codes:
                editor.take_codes(node)
                codes = {new: cast(tuple, editor.codes_of(new))[0] for new in new_values}
            else:
                editor.take_half(node)
                for new in new_values:
                    editor.return_half(new)
        for new in new_values if has_codes else ():
            new.replace_all_uses_with(codes[new])
        set_value(node, node.meta["val"].to(first_value.dtype))
        Stored.of(editor.program).replace(node, first_value)
        if store:
            buffers, owners, dims, *rest = cast(tuple, store.args)
            dims = [order.index(dim) if order and buffers[owner] is node else dim for owner, dim in zip(owners, dims)]
            store.args = buffers, owners, dims, *rest
            set_value(store, [each.meta["val"].clone() for each in buffers])
            set_value(cast(Node, self.buffer.new_value), store.meta["val"][buffers.index(node)])


def converting_state(to_backend: Lower, backend: Backend, methods: Collection[str]) -> Lower:
    """Extends one call of `EdgeProgramManager.to_backend`, in which `methods` go to `backend`."""

    def partition(edge: EdgeProgramManager, partitioner: Any) -> EdgeProgramManager:
        if not any(is_stateful(edge.exported_program(method)) for method in methods):
            return to_backend(edge, partitioner)
        with putting_off():
            lowered = to_backend(edge, partitioner)
        editors = {
            method: BoundaryEditor(program, lambda _: backend) for method, program in programs_of(lowered).items()
        }
        for holders in _shared_state(editors):
            if {id(each.editor) for each in holders} <= {id(editors[method]) for method in methods}:
                _convert(holders, backend)
        for editor in editors.values():
            editor.program.graph.eliminate_dead_code()
            set_results(editor.program, results(editor.program))
        set_programs(lowered, {method: editor.finish() for method, editor in editors.items()})
        compile_again({m: [d for d in each.delegates if not d.processed_bytes] for m, each in editors.items()})
        return lowered

    return partition


def _shared_state(editors: Mapping[str, BoundaryEditor]) -> list[list[_Holder]]:
    """Buffers of one name count as one too, since memory planning may yet be told to share them."""
    holders = [_Holder(editor, buffer) for editor in editors.values() for buffer in buffers(editor.program)]
    same, groups = UnionFind(), collections.defaultdict(list)
    for each in holders:
        same.union(each.buffer.identity(), each.buffer.identity(by_name=True))
    for each in holders:
        groups[same[each.buffer.identity()]].append(each)
    return [group for group in groups.values() if any(each.buffer.new_value for each in group)]


def _convert(holders: list[_Holder], backend: Backend) -> None:
    values = [each.buffer.first_value for each in holders]
    if not all(x.dtype in (torch.float32, torch.float16) and x.is_contiguous() for x in values):
        return
    if not all(each.is_private() for each in holders) or not any(each.readers for each in holders):
        return
    encoding, *others = (encoding for each in holders for encoding in each.encodings())
    is_inside = all(each.is_only_in_delegates() for each in holders)
    if any(other != encoding for other in others) or not (encoding or (is_inside and backend.computes_in_fp16)):
        return
    order = _best_order(holders) if is_inside else None
    converted: dict[Hashable, torch.Tensor] = {}
    for each, value in zip(holders, values):
        value = value.detach().permute(order or tuple(range(value.dim())))
        value = encoding.encode(value).to(in_fewest_bits(encoding).dtype) if encoding else value.half()
        each.convert(converted.setdefault(each.buffer.identity(), value.contiguous()), order, has_codes=bool(encoding))


def _best_order(holders: list[_Holder]) -> tuple[int, ...] | None:
    """The one that most readers want, unless it is the present one. Rows that broadcast cannot be permuted."""
    for each in holders:
        for write in row_writes(each.store)[each.buffer.node] if each.store else ():
            shape = rows_shape(each.buffer.node.meta["val"], write.dim, write.index.meta["val"])
            if shape.numel() != write.rows.meta["val"].numel():
                return None
    wanted = statistics.mode([*(order for each in holders for order in each.orders()), ()])
    return wanted if list(wanted) != sorted(wanted) else None


def _orders(node: Node) -> Iterator[tuple[int, ...]]:
    """For each reader, the order that it gives the dims of `node`."""
    sizes = shape_of(node)
    for user in node.users:
        while is_op(user, Kind.RESHAPE | Kind.COPY) and len(user.users) == 1:
            user = next(iter(user.users))
        yield _as_order_of(sizes, Op(user)) if is_op(user, Kind.PERMUTE) else tuple(range(len(sizes)))


def _as_order_of(sizes: list[int], permute: Op) -> tuple[int, ...]:
    """The permute reads a reshape of a tensor of these sizes. Dims that the reshape merged stay together."""
    ends = list(itertools.accumulate(permute.source.shape, operator.mul))
    places = [dim % permute.rank for dim in permute["dims"]]
    moving = [dim for dim, size in enumerate(sizes) if size > 1]
    moving.sort(key=lambda dim: places.index(bisect.bisect_left(ends, math.prod(sizes[: dim + 1]))))
    return tuple(moving.pop(0) if size > 1 else dim for dim, size in enumerate(sizes))


@contextlib.contextmanager
def _unread_by(node: Node | None) -> Iterator[None]:
    args = node.args if node else ()
    if node:
        node.args = ([],)
    try:
        yield
    finally:
        if node:
            node.args = args
