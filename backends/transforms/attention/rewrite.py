"""Attends to the old cache and to the new rows, so that nothing waits for a copy of the cache with those rows in it.

    softmax(q @ put(K, k).T + mask) @ put(V, v)
    ->  p = softmax(cat(q @ K.T, q @ k.T) + longer_mask);  p[:, :length] @ V + p[:, length:] @ v

The longer mask hides the rows that are overwritten, so the result is the same for any positions and any mask.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.transforms.attention.matching import CachedAttention, changes_no_value, find_attention, readers
from etnpu.backends.transforms.attention.positions import Columns, Integers
from etnpu.backends.transforms.attention.reading import Reading
from etnpu.backends.transforms.strided.emit_movement import read_view
from etnpu.backends.transforms.strided.functionalize import Functionalize
from etnpu.backends.transforms.strided.refresh_strides import copy_with_strides_of
from etnpu.backends.transforms.strided_plan.strided_view import View
from etnpu.exir.graph.aliases import Aliases, stored_values, written_by
from etnpu.exir.graph.arguments import with_arguments
from etnpu.exir.graph.builder import Builder, erase_unused
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op, dtype_of, shape_of

aten = torch.ops.aten

_ABSORBS_SCORES = -1e30  # Adding such a value to a score gives the value itself.
_MOST_DIMS = 4


class Sizes(NamedTuple):
    batch: int
    groups: int
    repeats: int  # heads of a group
    tokens: int
    length: int  # of the cache
    depth: int


class AttendToCaches(PassBase):
    """A backend overrides `groups_at_once`. `DecomposeAsStrided` must follow."""

    def __init__(self, edge_program: ExportedProgram | None = None) -> None:
        self.edge_program = edge_program

    def call(self, graph_module: GraphModule) -> PassResult:
        stored, nodes = stored_values(graph_module, self.edge_program), graph_module.graph.nodes
        attends = any(is_op(node, Kind.SOFTMAX, aten.scaled_dot_product_attention) for node in nodes)
        if not attends or not any(map(stored.is_state, nodes)):
            return PassResult(graph_module, False)
        has_changed, aliases = Functionalize().call(graph_module).modified, Aliases(graph_module.graph)
        if not all(aliases.is_only_written_back(aliases.owner(each)) for node in nodes for each in written_by(node)):
            return PassResult(graph_module, has_changed)
        integers, columns = Integers(stored), dict[Hashable, Columns]()
        for last in [each.last for each in find_attention(graph_module.graph.nodes, stored)]:
            (attention,) = find_attention([last], stored)  # Its query may be the result of one that is replaced by now.
            writes = [each.write for each in (attention.keys, attention.values) if each.write]
            index, *others = {integers.first_equal_to(write.positions) for write in writes} or [None]
            if others:
                continue
            for write in writes:
                write.node.replace_input_with(write.positions, cast(Node, index))
            sizes = _sizes(attention)
            wraps = any(is_op(write.node, aten.index_put) for write in writes)  # `index_copy` refuses negative ones.
            own = columns.setdefault((index, sizes.length, wraps), Columns(index, sizes.length, may_be_negative=wraps))
            _Writer(attention, sizes, own).write(self.groups_at_once(sizes))
            has_changed = True
        if has_changed:
            graph_module.recompile()
        return PassResult(graph_module, has_changed)

    def groups_at_once(self, sizes: Sizes) -> int:
        return sizes.groups


def _sizes(attention: CachedAttention) -> Sizes:
    *groups, length, depth = attention.keys.view.size
    *heads, tokens, _ = max(map(shape_of, (attention.last, *attention.steps)), key=len)
    batch = heads[0] if heads[1:] and not math.prod(groups) % heads[0] else 1
    return Sizes(batch, math.prod(groups) // batch, attention.keys.repeats, tokens, length, depth)


class _Writer:
    """Tensors are [batch, groups, rows, width], with a row for each token of each head of a group."""

    def __init__(self, attention: CachedAttention, sizes: Sizes, columns: Columns) -> None:
        self.attention, self.sizes, self.columns = attention, sizes, columns
        self.build, self.frame = Builder(attention.last), [sizes.batch, sizes.groups, sizes.repeats * sizes.tokens]
        ops = [(Op(step), before) for before, step in itertools.pairwise(attention.steps)]
        self.steps = [(op, before) for op, before in ops if not changes_no_value(op) or op.dtype != dtype_of(before)]
        self.factor = 1.0
        while self.steps and (number := _factor(*self.steps[0])) is not None:
            self.factor, self.steps = self.factor * number, self.steps[1:]
        if not attention.steps:
            self.factor = sizes.depth**-0.5 if (given := Op(attention.last)["scale"]) is None else given

    def write(self, at_once: int) -> None:
        """That many groups share each op."""
        attention, build = self.attention, self.build
        query = build.reshape(build.times(attention.query, self.factor), [*self.frame, self.sizes.depth])
        keys, values = (
            self._parts(attention.keys, is_transposed=True),
            self._parts(attention.values, is_transposed=False),
        )
        results = [
            self._attend(range(at, at + at_once), query, keys, values) for at in range(0, self.sizes.groups, at_once)
        ]
        result = build.reshape(
            build(aten.cat.default, results, 1) if results[1:] else results[0], shape_of(attention.last)
        )
        operands = attention.last.all_input_nodes
        build.replace_with(copy_with_strides_of(Op(attention.last).value, result, build))
        for check in [user for step in attention.steps for user in step.users if user not in readers(step)]:
            check.graph.erase_node(check)
        erase_unused(build.graph, operands)

    def _attend(self, groups: range, query: Node, keys: list[Node], values: list[Node]) -> Node:
        build, length, rows = self.build, self.sizes.length, self._cut(query, groups)
        parts = [build(aten.matmul.default, rows, self._cut(each, groups)) for each in keys]
        scores = build(aten.cat.default, parts, 3) if parts[1:] else parts[0]
        weights = self._written_out(scores, groups) if self.steps else self._fused(scores, groups)
        spans = (0, length), (length, length + self.columns.count)
        parts = [
            build(aten.matmul.default, build.cut(weights, 3, *span), self._cut(each, groups))
            for span, each in zip(spans, values)
        ]
        return build(aten.add.Tensor, *parts) if parts[1:] else parts[0]

    def _fused(self, scores: Node, groups: range) -> Node:
        op, size = Op(self.attention.last), (self.sizes.tokens, self.sizes.length)
        mask = op["attn_mask"]
        if op["is_causal"]:
            mask = self.columns.once(
                size, lambda: self.build.constant(torch.ones(size, dtype=torch.bool).tril(), "causal")
            )
        return self.build(aten._safe_softmax.default, self._masked(scores, mask, op.shape[:-2], groups), -1)

    def _written_out(self, value: Node, groups: range) -> Node:
        softmax = next(op for op, _ in self.steps if op.is_(Kind.SOFTMAX))
        mask, heads = None, softmax.shape[:-2]
        for (op, before), (following, _) in zip(self.steps, [*self.steps[1:], self.steps[0]]):
            if op is softmax:
                value = self._again(op, {before: self._masked(value, mask, heads, groups)}, dim=-1)
            elif changes_no_value(op):
                value = self.build.cast(value, op.dtype)
            elif following is softmax and (mask := self._added_by(op, before)):
                heads = op.shape[:-2]
            else:
                others = {
                    each: self.columns.extended(self.build, each)
                    for each in op.node.all_input_nodes
                    if each is not before
                }
                operands = {each: self._framed(longer, op.shape[:-2], groups) for each, longer in others.items()}
                value = self._again(op, {**operands, before: value})
        return value

    def _again(self, op: Op, operands: Mapping[Node, Node], **changes: Any) -> Node:
        args, kwargs = map_arg(with_arguments(op.node, changes), operands.__getitem__)
        return Builder(op.node, before=self.attention.last).verbatim(op.aten, args, kwargs)

    def _added_by(self, op: Op, scores: Node) -> Node | None:
        """The mask that `op` adds, or might as well add."""
        if op.is_(aten.add.Tensor) and op["alpha"] == 1 and len(op.node.all_input_nodes) == 2:
            (mask,) = (each for each in op.node.all_input_nodes if each is not scores)
            return mask if dtype_of(mask) == dtype_of(scores) else None
        if op.is_(aten.masked_fill) and (fill := op.number("value") or 0) <= _ABSORBS_SCORES:
            values = (self.build.tensor(each, op.dtype) for each in (fill, 0))
            return self.columns.once(
                ("filled", op["mask"], fill), lambda: self.build(aten.where.self, op["mask"], *values)
            )
        return None

    def _masked(self, scores: Node, mask: Node | None, heads: Sequence[int], groups: range) -> Node:
        added = self.columns.added_mask(self.build, mask, dtype_of(scores))
        return self.build(aten.add.Tensor, scores, self._framed(added, heads, groups)) if added else scores

    def _framed(self, operand: Node, heads: Sequence[int], groups: range) -> Node:
        """`operand` broadcasts to scores that start with the dims `heads`."""
        build, (batch, _, rows) = self.build, self.frame
        *lead, tokens, width = [1] * (len(heads) + 2 - len(shape_of(operand))) + shape_of(operand)

        def made() -> Node:
            if math.prod(lead) > 1 and (lead[0], heads[0], math.prod(lead)) != (batch, batch, batch):
                whole = build(aten.expand.default, operand, [*heads, self.sizes.tokens, width])
                return build.reshape(whole, [*self.frame, width])
            shared = build.reshape(operand, [math.prod(lead), 1, tokens, width])
            return (
                shared
                if tokens == rows or (tokens == 1 and len(groups) > 1)
                else build(aten.repeat.default, shared, [1, 1, rows // tokens, 1])
            )

        if math.prod(shape_of(operand)) == 1:
            return build.reshape(operand, [])
        return self._cut(self.columns.once(("framed", operand, *heads, *self.frame), made), groups)

    def _cut(self, tensor: Node, groups: range) -> Node:
        return tensor if shape_of(tensor)[1] == 1 else self.build.cut(tensor, 1, groups.start, groups.stop)

    def _parts(self, reading: Reading, *, is_transposed: bool) -> list[Node]:
        """The old cache, and the new rows if there are any."""
        parts, views = [], [(reading.state, reading.view)]
        for source, view in views + ([(reading.write.rows, reading.view_of_rows)] if reading.write else []):
            matrix = view.dims[-2:][:: -1 if is_transposed else 1]
            wanted, shape = View.of_dims([*view.dims[:-2], *matrix], view.offset), [size for size, _ in matrix]
            parts.append(read_view(source, wanted, [*self.frame[:2], *shape], self.build, _MOST_DIMS))
        return parts


def _factor(op: Op, scores: Node) -> float | None:
    """The number by which `op` multiplies. It goes on the query, which is smaller."""
    number = op.number("other") if op.is_(aten.mul.Tensor, aten.div.Tensor) and op["self"] is scores else None
    return (1 / number if op.is_(aten.div) else number) if number and op.dtype == dtype_of(scores) else None
