"""Masks for scores whose columns are those of the old cache, followed by those of the new rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import cast

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op, dtype_of, is_float_tensor, is_tensor, shape_of
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten


class Columns:
    """For one tensor of positions. Layers share their masks, so nothing is built twice."""

    def __init__(self, index: Node | None, length: int) -> None:
        self._index, self._length = index, length
        self.count = 0 if index is None else math.prod(shape_of(index))
        self._made: dict[Hashable, Node] = {}

    def once(self, key: Hashable, make: Callable[[], Node]) -> Node:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def extended(self, build: Builder, operand: Node) -> Node:
        """With the column of each new row's position once more, at the end."""
        if not self.count or shape_of(operand)[-1:] != [self._length]:
            return operand

        def joined() -> Node:
            last = len(shape_of(operand)) - 1
            again = build(aten.index_select.default, operand, last, self._positions(build))
            return build(aten.cat.default, [operand, again], last)

        return self.once(("extended", operand), joined)

    def added_mask(self, build: Builder, mask: Node | None, dtype: torch.dtype) -> Node | None:
        """`mask` is to be added, or is true where a score counts. The result also hides overwritten rows."""

        def made() -> Node:
            kept, given = self._live(build) if self.count else None, mask and self.extended(build, mask)
            if given and dtype_of(given) == torch.bool:
                kept, given = build(aten.logical_and.default, given, kept) if kept else given, None
            shown = given or build.tensor(0, dtype)
            return build(aten.where.self, kept, shown, build.tensor(-math.inf, dtype)) if kept else shown

        return self.once(("added", mask, dtype), made) if mask or self.count else None

    def _positions(self, build: Builder) -> Node:
        """An assignment takes negative ones too."""

        def made() -> Node:
            given = build.reshape(cast(Node, self._index), [self.count])
            return build(
                aten.where.self, build(aten.lt.Tensor, given, 0), build(aten.add.Tensor, given, self._length), given
            )

        return self.once("positions", made)

    def _live(self, build: Builder) -> Node:
        """A column counts unless a later row goes to its position."""

        def made() -> Node:
            positions = self._positions(build)
            old = build.constant(torch.arange(self._length, dtype=dtype_of(positions)), "positions")
            if self.count == 1:
                return build(
                    aten.ne.Tensor, build(aten.cat.default, [old, build(aten.add.Tensor, positions, 1)]), positions
                )
            columns = build.reshape(build(aten.cat.default, [old, positions]), [1, self._length + self.count])
            is_same = build(aten.eq.Tensor, columns, build.reshape(positions, [self.count, 1]))
            is_later = torch.ones(shape_of(is_same), dtype=torch.bool).tril(self._length - 1)
            hits = build(aten.logical_and.default, is_same, build.constant(is_later, "later"))
            return build(aten.logical_not.default, build(aten.any.dim, hits, 0))

        return self.once("live", made)


class Integers:
    """Knows the integer tensors that are computed alike, as each layer may count its positions by itself."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._first: dict[Hashable, Node] = {}
        self._known: dict[Node, Node] = {}

    def first_equal_to(self, node: Node) -> Node:
        if node not in self._known:
            self._known[node] = self._first_of(Op(node, self._stored))
        return self._known[node]

    def _first_of(self, op: Op) -> Node:
        node = op.node
        if (
            not op.aten
            or not is_tensor(node)
            or is_float_tensor(node)
            or torch.Tag.nondeterministic_seeded in op.aten.tags
        ):
            return node
        source = (
            op["src"] if op.is_(aten.copy.default) else op.is_(Kind.COPY | Kind.CAST | Kind.EXPAND) and op.source.node
        )
        if is_tensor(source) and (shape_of(source), dtype_of(source)) == (op.shape, op.dtype):
            return self.first_equal_to(source)
        key = node.target, repr(map_arg((node.args, node.kwargs), self.first_equal_to))
        return self._first.setdefault(key, node)
