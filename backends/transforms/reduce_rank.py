"""Keeps ops whose tensors have more dims than an NPU allows on that NPU.

A tensor of too high a rank is carried as the same elements, in the same order, in fewer dims. Views of it
then cost nothing, and each other op merges the dims that it does not tell apart (see `rank_rules`). The full
shape is restored only for what needs it: a graph output, or an op with no rule.
"""

from __future__ import annotations

import functools
import operator

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.transforms.decompose_as_strided import DecomposeAsStrided
from etnpu.backends.transforms.strided.emit_movement import PlanEmitter, source_of
from etnpu.backends.transforms.strided.functionalize_views import can_functionalize, functionalize
from etnpu.backends.transforms.strided.rank_rules import Site, permutation, rule_for, shape_of
from etnpu.backends.transforms.strided.refresh_strides import refresh_strides
from etnpu.backends.transforms.strided_plan import Limits
from etnpu.backends.transforms.strided_plan.movement import MIN_RANK_LIMIT, Step, merge_leading, reshape
from etnpu.backends.transforms.strided_plan.strided_view import Shape
from etnpu.exir.graph.aliases import Aliases, written_by
from etnpu.exir.graph.builder import Builder, erase_unused
from etnpu.exir.graph.kinds import Kind, is_dequantize, is_op, is_quantize
from etnpu.exir.graph.op import Op, tensors_of
from etnpu.exir.graph.reasons import is_pinned

aten = torch.ops.aten


class ReduceRank(PassBase):
    """Edits an ATen or edge graph in place, with or without quantize and dequantize ops.

    In an ATen graph, it must follow `DecomposeAsStrided`, since it changes strides, and it leaves the spelled-out
    forms of `pixel_shuffle` and `pixel_unshuffle` for a backend to fuse.
    """

    def __init__(self, max_rank: int = 5) -> None:
        self.limits = Limits(max_rank=max_rank)

    def max_rank_of(self, node: Node) -> int:
        """A backend overrides this for ops with a lower limit than the rest. No limit is below four."""
        return self.limits.max_rank

    def call(self, graph_module: GraphModule) -> PassResult:
        graph = graph_module.graph
        high = (node for node in graph.nodes if _rank(node) > MIN_RANK_LIMIT)
        if not any(_is_candidate(x, self.max_rank_of(x)) for node in high for x in (node, *node.users)):
            return PassResult(graph_module, False)
        aliases, functionalized = None, False
        if any(map(written_by, graph.nodes)):
            aliases = Aliases(graph)
            exposed = [x for node in graph.nodes for x in _written_later(node, aliases, self.max_rank_of(node))]
            exposed = [x for x in dict.fromkeys(map(aliases.owner, exposed)) if not aliases.is_only_written_back(x)]
            if functionalized := functionalize(graph, [x for x in exposed if can_functionalize(x, aliases)], aliases):
                DecomposeAsStrided(limits=self.limits)(graph_module)
                aliases = Aliases(graph)
        modified = _Reducer(graph, self, aliases).run() or functionalized
        if modified:
            graph_module.recompile()
        return PassResult(graph_module, modified)


class _Reducer:
    def __init__(self, graph: Graph, owner: ReduceRank, aliases: Aliases | None) -> None:
        self.graph, self.aliases = graph, aliases
        self.max_rank, self.max_rank_of = owner.limits.max_rank, owner.max_rank_of
        self.plans = PlanEmitter()
        self.carried: dict[Node, Step] = {}
        self.parts: dict[Node, list[Step]] = {}  # of ops with several results
        self.orders: dict[Step, tuple[Step, Shape, list[int]]] = {}
        self.replacements: dict[Node, Node] = {}
        self.left_alone = {part for node in graph.nodes for part in _pixel_pattern(node)}
        self.must_copy: set[Node] = set()
        if aliases:
            self._guard_against_writes(aliases)

    def run(self) -> bool:
        original = dict.fromkeys(self.graph.nodes)
        has_strides = not any(Op(node).is_edge for node in original)
        for node in original:
            if node.target is operator.getitem and node.args[0] in self.parts:
                self._replace(node, self.parts[node.all_input_nodes[0]][node.args[1]])
            elif self._wants(node) and (rule := rule_for(node)):
                result = rule(Site(node, self._elements, self.plans, self.max_rank_of(node), self.orders))
                if isinstance(result, list):
                    self.parts[node] = result
                elif result is not None:
                    self._replace(node, result)
        unused = [*self.replacements, *(node for node in self.graph.nodes if node not in original)]
        for check in self.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
            if check.args[0] in self.carried:  # It computes nothing, and would keep the full shape alive.
                unused += check.all_input_nodes
                self.graph.erase_node(check)
        erase_unused(self.graph, unused)
        if has_strides:
            refresh_strides(self.graph, self.replacements.values(), self.aliases)
        return bool(unused)

    def _guard_against_writes(self, aliases: Aliases) -> None:
        harmless = functools.cache(aliases.is_only_written_back)
        for node in self.graph.nodes:
            owners = [aliases.owner(x) for x in _written_later(node, aliases, self.max_rank_of(node))]
            if not all(map(harmless, owners)):
                self.left_alone.add(node)
            elif owners and aliases.owner(node) is node:
                self.must_copy.add(node)

    def _wants(self, node: Node) -> bool:
        follows = (is_quantize(node) or is_dequantize(node)) and node.args[0] in self.carried
        return node not in self.left_alone and (follows or _is_candidate(node, self.max_rank_of(node)))

    def _elements(self, node: Node) -> Step:
        return self.carried.get(node) or source_of(node)

    def _replace(self, node: Node, elements: Step) -> None:
        build = Builder(node)
        if node in self.must_copy:
            compact = reshape(elements, merge_leading(elements.unshaped.shape, self.max_rank))
            elements = source_of(build(aten.clone.default, self.plans(compact, build)))
        plan = reshape(elements, shape_of(node))
        too_high = len(plan.shape) > self.max_rank
        if plan.op == "reshape" and plan.unshaped.args == node.args[:1] and is_op(node, Kind.RESHAPE):
            result = node
        else:
            result = self.plans(plan, build, requantize=not too_high and not all(map(is_quantize, node.users)))
            node.replace_all_uses_with(result)
            self.replacements[node] = result
        # Where a quantize follows, it belongs before the last reshape, beside the op that it quantizes.
        follows_its_op = result is not node and not is_dequantize(self.plans(plan.unshaped, build))
        if plan.op != "source" and (too_high or follows_its_op):
            self.carried[result] = plan


def _rank(node: Node) -> int:
    return max((tensor.dim() for tensor in tensors_of(node)), default=0)


def _is_candidate(node: Node, max_rank: int) -> bool:
    involved = [node, *node.all_input_nodes]
    if node.op != "call_function" or all(_rank(x) <= max_rank for x in involved) or is_pinned(node):
        return False
    sizes = (size for x in involved for tensor in tensors_of(x) for size in tensor.shape)
    return all(map(tensors_of, involved)) and all(isinstance(size, int) and size > 0 for size in sizes)


def _written_later(node: Node, aliases: Aliases, max_rank: int) -> list[Node]:
    """The operands and result of a node of high rank through which a later write could tell a view from a copy."""
    if not _is_candidate(node, max_rank):
        return []
    return [x for x in (node, *node.all_input_nodes) if aliases.is_written_from(x, node)]


def _pixel_pattern(node: Node) -> list[Node]:
    """The reshape, permute and reshape around `node` that spell out `pixel_unshuffle` or `pixel_shuffle`."""
    if node.target is not aten.permute.default or _rank(node) != 6 or len(node.users) != 1:
        return []
    split, merged = node.all_input_nodes[0], next(iter(node.users))
    if not (is_op(split, Kind.RESHAPE) and is_op(merged, Kind.RESHAPE) and _is_candidate(node, 5)):
        return []
    n, c, *rest = shape_of(split)
    match permutation(node), rest:
        case [0, 1, 3, 5, 2, 4], [h, r, w, other] if r == other:
            ends = (n, c, h * r, w * r), (n, c * r * r, h, w)
        case [0, 1, 4, 2, 5, 3], [r, other, h, w] if r == other:
            ends = (n, c * r * r, h, w), (n, c, h * r, w * r)
        case _:
            return []
    return [split, node, merged] if ends == (shape_of(split.all_input_nodes[0]), shape_of(merged)) else []
