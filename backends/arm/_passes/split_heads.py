"""Runs batched attention one head at a time, so that Q, V and the result need no transpose.

Between `[B, N, H, D] -> [B, H, N, D]` and the transpose back, no op mixes two heads. One head alone has the same
memory order on both sides, so the first transpose becomes slices and the last a concatenation. Vela estimates
several times fewer cycles for that on Ethos-U85. With a batch of one it estimates no gain, and nothing changes.
"""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.arm._passes.propagate_view_copy_permute_pass import PropagateTosaViewCopyPermutePass
from etnpu.backends.transforms.layout import crossings
from etnpu.backends.transforms.layout.crossings import POINTWISE, Crossing
from etnpu.backends.transforms.layout.dim_maps import Shape, cuts_of
from etnpu.backends.transforms.layout.op_frame import Frame
from etnpu.backends.transforms.layout.propagate_view_copy_permute_pass import PERMUTE, VIEW, VIEWS, step_of
from etnpu.backends.transforms.layout.rearrangement import Transposition
from etnpu.backends.transforms.rewrite.builder import Builder

MOST_HEADS = 16  # Each head repeats the ops of a softmax, which every later pass and Vela must then visit.
_aten = exir_ops.edge.aten
_MATMUL = exir_ops.backend.tosa.MATMUL.default
_MATRIX = Crossing(lambda args, frame: frame._replace(dims=(1, 2)))


class SplitHeadsPass(PassBase):
    """Runs after `propagation`, whose rules say which ops and tensors it may touch. Edits the graph in place."""

    def __init__(self, propagation: PropagateTosaViewCopyPermutePass) -> None:
        self.propagation = propagation

    def call(self, graph_module: GraphModule) -> PassResult:
        modified = False
        for permute in graph_module.graph.find_nodes(op="call_function", target=PERMUTE):
            sizes = _swapped_sizes(permute)
            if sizes and sizes[1] <= MOST_HEADS and self.propagation.is_movable(permute):
                region = _Region(permute, sizes, self.propagation)
                if any(node.target == _MATMUL for node in region.members):
                    region.split()
                    modified = True
        if modified:
            self.propagation.call(graph_module)
            graph_module.recompile()
        return PassResult(graph_module, modified)


def _shape(node: Node) -> Shape:
    return tuple(node.meta["val"].shape)


def _swapped_sizes(node: Node) -> Shape | None:
    """For a permute that swaps the middle two of four dims, none of them 1, their sizes before it."""
    if node.target != PERMUTE or crossings.static_shape(node.meta["val"]) is None:
        return None
    swap = Transposition.of(_shape(node.all_input_nodes[0]), step_of(node).order or ())
    return swap.sizes if swap and swap.order == (0, 2, 1, 3) else None


class _Member(NamedTuple):
    """An op that runs once for each head. A tensor's `rows` say that it lies in memory as `[rows, heads, rest]`."""

    rows: int
    operand_rows: dict[Node, int]  # Without the operands that all heads share.
    crossing: Crossing = POINTWISE
    frames: tuple[Frame, ...] = ()  # For all heads, and for one.


class _Region:
    """The ops that only `last`, a transpose back, needs, and that follow a transpose which slices can replace."""

    def __init__(self, last: Node, sizes: Shape, rules: PropagateTosaViewCopyPermutePass) -> None:
        self._last, self._rules = last, rules
        self._batch, self._heads = sizes[:2]
        self._head_shape = (self._batch, *sizes[2:])
        self._build = Builder(last)
        self.members: dict[Node, _Member] = {}
        for node, member in reversed(self._ancestors().items()):
            if node.target == PERMUTE or any(operand in self.members for operand in member.operand_rows):
                self.members[node] = member

    def _ancestors(self) -> dict[Node, _Member]:
        """Each comes after all of its users, which agree on where its heads lie."""
        found: dict[Node, _Member] = {}
        asked: collections.Counter[tuple[Node, int]] = collections.Counter()
        pending = [(self._last.all_input_nodes[0], self._batch)]
        while pending:
            node, rows = request = pending.pop()
            asked[request] += 1
            if asked[request] == len(node.users) and (member := self._as_member(node, rows)):
                found[node] = member
                pending += () if node.target == PERMUTE else member.operand_rows.items()
        return found

    def _as_member(self, node: Node, rows: int) -> _Member | None:
        if node.target == PERMUTE:
            sizes = _swapped_sizes(node)
            if not sizes or (sizes[0], sizes[2]) != (rows, self._heads) or not self._rules.is_movable(node):
                return None
            return _Member(rows, {node.all_input_nodes[0]: rows * sizes[1]})
        if node.target in VIEWS:
            return _Member(rows, {node.all_input_nodes[0]: rows}) if self._rules.is_movable(node) else None
        crossing = self._crossing(node)
        frame = crossings.read_frame(node, crossing) if crossing else None
        dim = self._head_dim(frame.shapes[-1], rows) if frame else None
        if crossing is None or frame is None or dim is None or dim in frame.dims:
            return None
        one_head = frame._replace(shapes=tuple(self._divided(shape, dim) for shape in frame.shapes))
        rows_in_dim = rows // math.prod(frame.shapes[-1][:dim])
        operands = zip(crossings.operands_of(node, crossing), frame.shapes)
        operand_rows = {operand: math.prod(shape[:dim]) * rows_in_dim for operand, shape in operands if shape[dim] > 1}
        fits = self._rules.accepts(node, frame, one_head)
        return _Member(rows, operand_rows, crossing, (frame, one_head)) if fits else None

    def _crossing(self, node: Node) -> Crossing | None:
        """An accumulator's rescale cannot change layout, but it can split together with its matmul."""
        if node.target == _MATMUL:
            return _MATRIX if self._rules.is_movable(node) else None
        if node.target == exir_ops.backend.tosa.RESCALE.default and node.all_input_nodes[0].target == _MATMUL:
            return POINTWISE
        return self._rules.crossing(node)

    def _head_dim(self, shape: Shape, rows: int) -> int | None:
        ends = cuts_of(shape)
        holds = (rows % (end // size) == 0 and end % (rows * self._heads) == 0 for size, end in zip(shape, ends))
        return next((dim for dim, found in enumerate(holds) if found), None)

    def _divided(self, shape: Shape, dim: int) -> Shape:
        return (*shape[:dim], max(shape[dim] // self._heads, 1), *shape[dim + 1 :])

    def split(self) -> None:
        parts = [self._one_head(head) for head in range(self._heads)]
        joined = self._build(_aten.cat.default, [self._viewed(part, self._head_shape) for part in parts], 2)
        self._build.replace_with(self._viewed(joined, _shape(self._last)))
        for node in reversed(self.members):
            node.graph.erase_node(node)

    def _one_head(self, head: int) -> Node:
        parts: dict[Node, Node] = {}
        for node, member in self.members.items():
            if node.target == PERMUTE:
                ((source, rows),) = member.operand_rows.items()
                parts[node] = self._slice(source, (member.rows, rows // member.rows), (), head)
                continue
            operands = {
                operand: parts.get(operand) or self._slice(operand, (rows,), _shape(operand)[-1:], head)
                for operand, rows in member.operand_rows.items()
            }
            parts[node] = operands.popitem()[1] if node.target in VIEWS else self._copy(node, member, operands)
        return parts[self._last.all_input_nodes[0]]

    def _slice(self, node: Node, before: Shape, after: Shape, head: int) -> Node:
        """One head in the three dims of a matmul, since Vela makes a copy for a view of a slice."""
        length = math.prod(_shape(node)) // math.prod(before) // self._heads
        after = after if length % math.prod(after) == 0 else ()
        size = length // math.prod(after)
        whole = self._viewed(node, (*before, size * self._heads, *after))
        return self._build(_aten.slice_copy.Tensor, whole, len(before), head * size, (head + 1) * size)

    def _copy(self, node: Node, member: _Member, operands: dict[Node, Node]) -> Node:
        for operand, shape in zip(crossings.operands_of(node, member.crossing), member.frames[1].shapes):
            if operand in operands:
                operands[operand] = self._viewed(operands[operand], shape[len(shape) - len(_shape(operand)) :])
        with node.graph.inserting_before(self._last):
            copy = node.graph.node_copy(node, lambda operand: operands.get(operand, operand))
        crossings.write_frame(copy, member.crossing, *member.frames)
        return copy

    def _viewed(self, node: Node, shape: Shape) -> Node:
        """The next propagation merges equal and consecutive views."""
        return node if _shape(node) == shape else self._build(VIEW, node, list(shape))
