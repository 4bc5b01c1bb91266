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
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._report.collect import describe_op
from etnpu._verify import graphs
from etnpu._verify.error import relative_error
from etnpu._verify.simulation import record


def find_drift(
    eager: ExportedProgram, lowered: ExportedProgram, inputs: Sequence[Any], output: int, tolerance: float
) -> tuple[Node, float] | None:
    """The op, and the error of its result, where the difference in user output number `output` starts."""
    wanted = record(eager, inputs)
    candidates = defaultdict(list)
    for node, value in record(lowered, inputs).items():
        if node.op == "call_function":
            candidates[_place(node, value)].append(value)

    @functools.cache
    def error(node: Node) -> float | None:
        if node.op != "call_function" or node not in wanted:
            return None
        values = candidates[_place(node, wanted[node])]
        return min((relative_error(v.reshape(wanted[node].shape), wanted[node]) for v in values), default=None)

    def first_unmatched(start: Sequence[Node]) -> Node | None:
        """Among `start`, or where those have no counterpart, among the nearest values before them that have."""
        nearest = graphs.needed_for(start, lambda node: error(node) is not None)
        return min((node for node in nearest if (error(node) or 0.0) > tolerance), default=None)

    name = eager.graph_signature.user_outputs[output]
    found = None
    sources = [node for node in eager.graph.output_node().all_input_nodes if node.name == name]
    while node := first_unmatched(sources):
        found, sources = node, node.all_input_nodes
    return (graphs.producer(found), error(found) or 0.0) if found else None


def _place(node: Node, value: torch.Tensor) -> tuple:
    op = describe_op(graphs.producer(node))
    return op.module, op.source, value.numel(), value.is_floating_point()
