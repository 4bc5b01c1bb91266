"""Finds the op of the eager model at which the lowered graph, simulated in PyTorch, starts to differ from it.

Rewrites leave the two graphs with different nodes, but each node keeps its module and source line. An eager value
is matched if a lowered value from the same place is close to it. A fusion leaves the values inside it unmatched
although its result is right, so the search does not go forward to the first unmatched value. It goes back from a
wrong output for as long as an op's inputs are unmatched too.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu import _graphs as graphs
from etnpu._judge.error import relative_error
from etnpu._report.collect import describe_op
from etnpu.backends.transforms.rewrite.driver import fired_rules
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.provenance import origins

Values = dict[Node, torch.Tensor]


@dataclass(frozen=True)
class Drift:
    source: Node  # in the eager model's graph
    lowered: Node  # its counterpart, whose name skip sets take
    pieces: list[Node]  # all lowered ops from its module and source line
    error: float


def find_drift(eager: ExportedProgram, wanted: Values, got: Values, output: int, tolerance: float) -> Drift | None:
    """Where the difference in user output number `output` starts, from the values of the two graphs."""
    by_place = defaultdict(list)
    for node in got:
        if node.op == "call_function":
            by_place[_place(node)].append(node)

    @functools.cache
    def errors(node: Node) -> dict[Node, float]:
        if node.op != "call_function" or node not in wanted:
            return {}
        value = wanted[node]
        candidates = [each for each in by_place[_place(node)] if _form(got[each]) == _form(value)]
        candidates = [each for each in candidates if not _is_inside_a_rewrite(each)] or candidates
        return {each: relative_error(got[each].reshape(value.shape), value) for each in candidates}

    def first_unmatched(start: Sequence[Node]) -> Node | None:
        """Among `start`, or where those have no counterpart, among the nearest values before them that have."""
        nearest = graphs.needed_for(start, lambda node: bool(errors(node)))
        return min((node for node in nearest if min(errors(node).values(), default=0.0) > tolerance), default=None)

    found, result = None, graphs.output_nodes(eager)[output]
    sources = [result] if isinstance(result, Node) else []
    while unmatched := first_unmatched(sources):
        found, sources = unmatched, unmatched.all_input_nodes
    if found is None:
        return None
    source, off_by = graphs.producer(found), errors(found)
    operands = {each for node in sources for each, error in errors(node).items() if error <= tolerance}
    off_by = {each: error for each, error in off_by.items() if each not in operands} or off_by
    nearest = min(off_by, key=lambda each: (_unlikeness(graphs.producer(each), source), off_by[each]))
    pieces = [graphs.producer(each) for each in by_place[_place(found)]]
    return Drift(source, graphs.producer(nearest), pieces, min(off_by.values()))


def _place(node: Node) -> tuple:
    op = describe_op(graphs.producer(node))
    return op.module, op.source


def _is_inside_a_rewrite(node: Node) -> bool:
    """Such a value may be right although the rewrite's result is not."""
    rule = fired_rules(node)[:1]
    return bool(rule) and all(user.op != "output" and fired_rules(user)[:1] == rule for user in node.users)


def _form(value: torch.Tensor) -> tuple:
    return value.numel(), value.is_floating_point()


def _unlikeness(lowered: Node, source: Node) -> tuple[bool, bool]:
    is_related = any(Op(source).base_name in name for name in (Op(lowered).base_name, *origins(lowered)))
    return graphs.is_plumbing(lowered) or bool(graphs.delegate_of(lowered)), not is_related
