"""Masks for scores whose columns are those of the old cache, followed by those of the new rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from typing import cast

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op, dtype_of, is_float_tensor, is_integer, is_tensor, shape_of
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten


class Columns:
    """For one tensor of positions. Layers share their masks, so nothing is built twice."""

    def __init__(self, index: Node | None, length: int, *, may_be_negative: bool) -> None:
        self._index, self._length, self._may_be_negative = index, length, may_be_negative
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
        return self.once(("extended", operand), lambda: _joined(build, [operand, self._at_positions(build, operand)]))

    def added_mask(self, build: Builder, mask: Node | None, dtype: torch.dtype) -> Node | None:
        """`mask` is to be added, or is true where a score counts. The result also hides overwritten rows."""

        def added(shown: Node) -> Node:
            return build(aten.where.self, shown, build.tensor(0, dtype), build.tensor(-math.inf, dtype))

        def made() -> Node:
            given = added(mask) if mask and dtype_of(mask) == torch.bool else mask
            if given and not self.count:
                return given
            old, new = (
                self.once((each, dtype), functools.partial(added, each)) if each else None for each in self._live(build)
            )
            if given is None or shape_of(given)[-1:] != [self._length]:
                hidden = _joined(build, [cast(Node, old), new or build.constant(torch.zeros(1, dtype=dtype))])
                return build(aten.add.Tensor, given, hidden) if given else hidden
            parts = zip((given, self._at_positions(build, given)), (old, new))
            return _joined(build, [build(aten.add.Tensor, part, hidden) if hidden else part for part, hidden in parts])

        return self.once(("added", mask, dtype), made) if mask or self.count else None

    def _at_positions(self, build: Builder, operand: Node) -> Node:
        return build(aten.index_select.default, operand, len(shape_of(operand)) - 1, self._positions(build))

    def _positions(self, build: Builder) -> Node:
        def made() -> Node:
            given = build.reshape(cast(Node, self._index), [self.count])
            if not self._may_be_negative:
                return given
            is_negative = build(aten.lt.Tensor, given, 0)
            return build(aten.where.self, is_negative, build(aten.add.Tensor, given, self._length), given)

        return self.once("positions", made)

    def _live(self, build: Builder) -> tuple[Node, Node | None]:
        """Which old rows and which new ones the cache holds after the write. Of rows for one position, the last."""
        positions = self._positions(build)

        def numbers(count: int) -> Node:
            return self.once(count, lambda: build.constant(torch.arange(count, dtype=torch.int32), "numbers"))

        if self.count == 1:
            return self.once("old", lambda: build(aten.ne.Tensor, numbers(self._length), positions)), None
        nobody = self.once("nobody", lambda: build.constant(torch.full([self._length], -1, dtype=torch.int32)))
        writers = self.once("writers", lambda: build(aten.index_put.default, nobody, [positions], numbers(self.count)))
        return (
            self.once("old", lambda: build(aten.lt.Tensor, writers, 0)),
            self.once("new", lambda: build(aten.eq.Tensor, self._at_positions(build, writers), numbers(self.count))),
        )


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
        if is_tensor(node) and is_integer(op.dtype) and (values := op.constant) is not None:
            return self._first.setdefault((values.dtype, values.shape, values.numpy().tobytes()), node)
        if (
            not op.aten
            or not is_tensor(node)
            or is_float_tensor(node)
            or torch.Tag.nondeterministic_seeded in op.aten.tags
        ):
            return node
        source = (
            op.get("src") if _overwrites_all(op) else op.is_(Kind.COPY | Kind.CAST | Kind.EXPAND) and op.source.node
        )
        if is_tensor(source) and (shape_of(source), dtype_of(source)) == (op.shape, op.dtype):
            return self.first_equal_to(source)
        key = node.target, repr(map_arg((node.args, node.kwargs), self.first_equal_to))
        return self._first.setdefault(key, node)


def _overwrites_all(op: Op) -> bool:
    return op.is_(aten.copy.default) or (op.is_(aten.as_strided_scatter) and op.value.numel() == 1)


def _joined(build: Builder, parts: list[Node]) -> Node:
    return build(aten.cat.default, parts, len(shape_of(parts[0])) - 1)
