"""Runs attention one head at a time, so that Q, V and the result need no transpose, and K and V no repeat.

Between `[B, N, H, D] -> [B, H, N, D]` and the transpose back, no op mixes two heads. One head alone has the same
memory order on both sides, so the first transpose becomes slices and the last a concatenation.

The pass starts at a transpose back and asks upwards for one head of each tensor. A request passes through ops that
only move elements, as a strided view, so a packed QKV and grouped keys need no pattern of their own.
"""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.transforms.layout import crossings
from etnpu.backends.transforms.layout.crossings import MATRICES, Crossing
from etnpu.backends.transforms.layout.op_frame import Frame
from etnpu.backends.transforms.layout.rearrangement import Transposition
from etnpu.backends.transforms.propagate_view_copy_permute_pass import (
    PERMUTE,
    PropagateViewCopyPermutePass,
    step_of,
)
from etnpu.backends.transforms.strided.emit_movement import read_view
from etnpu.backends.transforms.strided.movement_views import moved_from
from etnpu.backends.transforms.strided_plan.movement import MIN_RANK_LIMIT
from etnpu.backends.transforms.strided_plan.strided_view import Shape, View
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import shape_of

aten = torch.ops.aten


class Heads(NamedTuple):
    """Says that a tensor lies in memory as `[rows, number, unit]`."""

    rows: int
    number: int
    unit: int

    def one(self, head: int) -> View:
        return View((self.rows, self.unit), (self.number * self.unit, 1), head * self.unit)


class Attention(NamedTuple):
    """What a backend is told when it decides whether to split."""

    heads: Heads  # of the result, before it is transposed back
    matmuls: list[Node]
    ops: int  # that each head repeats
    is_partial: bool  # Whether a matmul that stays whole makes or shares an operand, so that its transposes stay.


class SplitHeadsPass(PassBase):
    """Edits an edge graph in place. `rules` say which ops and tensors it may touch. No value changes.

    A backend overrides the methods after `call`.
    """

    # Where a head needs a transpose of its own, as K does: one for each, or one before they are cut apart.
    transposes_each_head = True

    def __init__(self, rules: PropagateViewCopyPermutePass) -> None:
        self.rules = rules

    def call(self, graph_module: GraphModule) -> PassResult:
        made: set[Node] = set()  # What is split once is not split again, say by the transpose that merges windows.
        for last in graph_module.graph.find_nodes(op="call_function", target=PERMUTE):
            if last.users and (heads := _heads_put_back(last)) and self.rules.is_movable(last):
                region = _Region(last, heads, self)
                attention = region.attention()
                if attention.matmuls and made.isdisjoint(attention.matmuls) and self.pays(attention):
                    made.update(_Writer(region, self).write())
        if made:
            graph_module.recompile()
        return PassResult(graph_module, bool(made))

    def pays(self, attention: Attention) -> bool:
        return True

    def accepts(self, node: Node, old: Frame, new: Frame) -> bool:
        return self.rules.accepts(node, old, new)


def _heads_put_back(node: Node) -> Heads | None:
    """For a permute that swaps heads with tokens, where the heads lie before it. One token alone moves nothing."""
    if crossings.static_shape(node.meta["val"]) is None:
        return None
    shape, order = tuple(shape_of(node.all_input_nodes[0])), step_of(node).order or ()
    if order != (0, 2, 1, 3) or shape[1] == 1:
        swap = Transposition.of(shape, order)
        if swap is None or swap.order not in ((0, 2, 1, 3), (1, 0, 2)):
            return None
        shape = (1, *swap.sizes)[-4:]
    return Heads(shape[0], shape[1], shape[2] * shape[3])


class _Reading(NamedTuple):
    """Each head of one operand, as a view of `source`: `first`, shifted by an address of `starts`."""

    source: Node
    starts: View
    first: View
    was_permuted: bool = False

    def of_head(self, head: int) -> View:
        return self.first.shifted(int(self.starts.addresses()[head]))

    def through(self, source: Node, moved: View, is_permute: bool) -> _Reading | None:
        both = View.of_dims([*self.starts.dims, *self.first.dims], self.first.offset).through(moved)
        if both is None:
            return None
        count = next(n for n in range(len(both.size) + 1) if math.prod(both.size[:n]) == self.starts.numel)
        starts, first = View.of_dims(both.dims[:count]), View.of_dims(both.dims[count:], both.offset)
        return _Reading(source, starts, first, self.was_permuted or is_permute)

    def heads(self) -> Heads | None:
        """Where the heads lie in `source`, if each is read within itself."""
        runs, total = self.starts.runs, math.prod(shape_of(self.source))
        if len(runs) != 1 or total % math.prod(runs[0]):
            return None
        heads = Heads(total // math.prod(runs[0]), *runs[0])
        return heads if self.first.relative_to(heads.one(0)) else None


class _Member(NamedTuple):
    """An op that runs once for each head."""

    heads: Heads
    crossing: Crossing
    frames: tuple[Frame, Frame]  # For all heads, and for one.
    readings: dict[Node, _Reading]  # Without the operands that all heads share.


class _Region:
    """The ops that only `last`, a transpose back, needs, and that follow a transpose or a matmul."""

    def __init__(self, last: Node, heads: Heads, owner: SplitHeadsPass) -> None:
        self.last, self.heads, self._owner = last, heads, owner
        self.visited: list[Node] = []  # Each comes before its inputs.
        self._readers: dict[Node, set[Node]] = collections.defaultdict(set)  # Those that nothing else needs.
        self._wanted: dict[Node, list[Heads | None]] = collections.defaultdict(list)
        self._pending: list[_Later] = []
        self.result = self._read(last.all_input_nodes[0], heads, last)
        self.members: dict[Node, _Member] = {}
        for node, member in reversed(self._ancestors().items()):
            follows = any(each.was_permuted or each.source in self.members for each in member.readings.values())
            if follows or member.crossing is MATRICES:
                self.members[node] = member

    def attention(self) -> Attention:
        matmuls = [node for node, member in self.members.items() if member.crossing is MATRICES]
        others = (user for node in self.visited if moved_from(node) for user in node.users if user not in self.members)
        is_partial = len(matmuls) < 2 or any(self._owner.rules.batching(user) is MATRICES for user in others)
        return Attention(self.heads, matmuls, len(self.members), is_partial)

    def _ancestors(self) -> dict[Node, _Member]:
        found: dict[Node, _Member] = {}
        while self._pending:
            node = heapq.heappop(self._pending).node
            self.visited.append(node)
            if len(self._readers[node]) < len(node.users):
                continue
            wanted = set(self._wanted[node])
            if not wanted:  # Every reading passed through it.
                self._note(node.all_input_nodes[0], reader=node)
            elif len(wanted) == 1 and (heads := wanted.pop()) and (member := self._as_member(node, heads)):
                found[node] = member
        return found

    def _note(self, node: Node, reader: Node | None = None) -> None:
        if node not in self._readers:
            heapq.heappush(self._pending, _Later(node))
        self._readers[node].update([reader] if reader else [])

    def _read(self, operand: Node, heads: Heads, reader: Node) -> _Reading:
        reading = _Reading(operand, View((heads.number,), (heads.unit,)), heads.one(0))
        self._note(operand, reader)
        while further := self._further(reading):
            reading = further
        self._wanted[reading.source].append(reading.heads())
        return reading

    def _further(self, reading: _Reading) -> _Reading | None:
        node = reading.source
        moved = moved_from(node)
        if moved is None or not self._owner.rules.only_moves(node, moved[0]):
            return None
        further = reading.through(*moved, is_permute=node.target == PERMUTE)
        if further is None or not _is_plain(further.first, self._owner.transposes_each_head):
            return None
        return further

    def _as_member(self, node: Node, heads: Heads) -> _Member | None:
        is_op_of_one_result = node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor)
        crossing = self._owner.rules.batching(node) if is_op_of_one_result else None
        old = crossings.read_frame(node, crossing) if crossing else None
        if crossing is None or old is None:
            return None
        # With the sequence first, each head of each sample is a head, and those may lie in two dims.
        frame = old if _dim_of(heads, old.shapes[-1]) is not None else _in_three_dims(old) or old
        if (dim := _dim_of(heads, frame.shapes[-1])) is None or dim in frame.dims:
            return None
        divided = tuple((*shape[:dim], max(shape[dim] // heads.number, 1), *shape[dim + 1 :]) for shape in frame.shapes)
        one_head = frame._replace(shapes=divided)
        choices = (each for each in (_in_three_dims(one_head), one_head) if each)
        chosen = next((each for each in choices if self._owner.accepts(node, old, each)), None)
        if chosen is None:
            return None
        rows_in_dim = heads.rows // math.prod(frame.shapes[-1][:dim])
        readings = {}
        for operand, shape in zip(crossings.operands_of(node, crossing), frame.shapes):
            if shape[dim] > 1:
                rows = math.prod(shape[:dim]) * rows_in_dim
                own = Heads(rows, heads.number, math.prod(shape) // rows // heads.number)
                readings[operand] = self._read(operand, own, node)
        return _Member(heads, crossing, (old, chosen), readings)


class _Later(NamedTuple):
    """Puts the latest node at the top of a heap."""

    node: Node

    def __lt__(self, other: Any) -> bool:
        return other.node < self.node


def _is_plain(view: View, may_transpose: bool) -> bool:
    """Whether slices and at most a transpose read it. What repeats within a head is better left to its own op."""
    in_order = view.moving_dims == sorted(view.moving_dims)
    return view.is_nested and (in_order or may_transpose)


def _dim_of(heads: Heads, shape: Shape) -> int | None:
    """The dim that has all of the heads in it."""
    for dim, size in enumerate(shape):
        before = math.prod(shape[:dim])
        if heads.rows % before == 0 and before * size % (heads.rows * heads.number) == 0:
            return dim
    return None


def _in_three_dims(frame: Frame) -> Frame | None:
    """The op on a batch of matrices, like the matmuls beside it, so that no reshape comes between them."""
    extra = frame.rank - 3
    batches = {shape[:-2] for shape in frame.shapes if math.prod(shape[:-2]) > 1}
    if extra <= 0 or len(batches) > 1 or any(dim <= extra for dim in frame.dims):
        return None
    shapes = tuple((math.prod(shape[:-2]), *shape[-2:]) for shape in frame.shapes)
    return frame._replace(shapes=shapes, dims=tuple(dim - extra for dim in frame.dims))


class _Writer:
    """Builds nothing twice, so heads that share their keys share all that is done to them."""

    def __init__(self, region: _Region, owner: SplitHeadsPass) -> None:
        self._region, self._owner = region, owner
        self._build = Builder(region.last)
        self._parts: dict[tuple[Node, int], Node] = {}
        self._made: dict[Any, Node] = {}

    def write(self) -> Iterable[Node]:
        """Returns the new nodes."""
        region, (batch, count, unit) = self._region, self._region.heads
        depth = _depth(region.last, unit)
        parts = [self._read(region.result, head, (batch, unit // depth, depth)) for head in range(count)]
        joined = self._call(aten.cat.default, parts, 2)
        self._build.replace_with(self._shaped(joined, shape_of(region.last)))
        for node in region.visited:
            if node.op == "call_function" and not node.users:
                node.graph.erase_node(node)
        return self._made.values()

    def _read(self, reading: _Reading, head: int, shape: Sequence[int]) -> Node:
        source, view = reading.source, reading.of_head(head)
        if member := self._region.members.get(source):
            own = view.offset // member.heads.unit % member.heads.number
            source, view = self._part(source, member, own), view.relative_to(member.heads.one(own)) or view
        else:
            source = self._shaped(source, _shape_to_cut(reading, self._region.heads.rows))
        return read_view(source, view, shape, self._call, MIN_RANK_LIMIT)

    def _part(self, node: Node, member: _Member, head: int) -> Node:
        if (node, head) not in self._parts:
            operands = {}
            for operand, shape in zip(crossings.operands_of(node, member.crossing), member.frames[1].shapes):
                reading = member.readings.get(operand)
                operands[operand] = self._read(reading, head, shape) if reading else self._shaped(operand, shape)
            key = node, *operands.values()
            if key not in self._made:
                self._made[key] = Builder(node, before=self._region.last).copy(node, operands)
                crossings.write_frame(self._made[key], member.crossing, *member.frames)
            self._parts[node, head] = self._made[key]
        return self._parts[node, head]

    def _shaped(self, node: Node, shape: Sequence[int]) -> Node:
        return node if shape_of(node) == list(shape) else self._call(aten.reshape.default, node, list(shape))

    def _call(self, op: Any, source: Any, *args: Any) -> Node:
        key = op, str(source), str(args)
        if key not in self._made:
            self._made[key] = node = self._build(op, source, *args)
            self._owner.rules.annotate(node, node.all_input_nodes[0])
        return self._made[key]


def _shape_to_cut(reading: _Reading, batch: int) -> Sequence[int]:
    """Heads that lie along the last dim are cut in the three dims of their matmuls.

    For a reshape of a slice Vela makes a copy, and HTP no longer cuts a linear layer's weights in place of its result.
    """
    shape = shape_of(reading.source)
    if not shape or reading.starts.extent > shape[-1] or math.prod(shape[:-1]) % batch:
        return shape
    return batch, math.prod(shape[:-1]) // batch, shape[-1]


def _depth(last: Node, unit: int) -> int:
    """How many elements of one head stay together in the transpose back."""
    swap = Transposition.of(tuple(shape_of(last.all_input_nodes[0])), step_of(last).order or ())
    return unit if swap is None else 1 if swap.order[-1] != len(swap.order) - 1 else swap.sizes[-1]
