"""Random graphs for property tests of partitioning."""

import operator
from dataclasses import dataclass

from hypothesis import strategies as st
from torch.fx import Graph, Node


def op(*_):
    """Stands for any op."""


def dequantize_per_tensor(*_):
    """Stands for a DQ, which the search knows by name."""


@dataclass
class Drawn:
    graph: Graph
    supported: set[Node]  # getitems included
    weight: Node

    def is_weight(self, node):
        return node is self.weight


@st.composite
def graphs(draw, max_ops=7):
    graph = Graph()
    weight = graph.placeholder("weight")
    values, supported = [weight, graph.placeholder("x")], set()
    for _ in range(draw(st.integers(1, max_ops))):
        kind = draw(st.sampled_from(["plain", "plain", "tuple", "dq"]))
        sources = draw(st.lists(st.sampled_from(values), min_size=1, max_size=1 if kind == "dq" else 3))
        node = graph.call_function(dequantize_per_tensor if kind == "dq" else op, tuple(sources))
        parts = [graph.call_function(operator.getitem, (node, i)) for i in range(2 * (kind == "tuple"))]
        values += parts or [node]
        if draw(st.sampled_from([True, True, False])):
            supported.update([node, *parts])
    graph.output([value for value in values[2:] if not value.users])
    return Drawn(graph, supported, weight)
