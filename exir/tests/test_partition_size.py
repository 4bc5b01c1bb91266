import operator

import torch
from hypothesis import given, strategies as st

from etnpu.exir.backend.partition_size import split_oversized


def build(steps):
    """Each step is a kind, and how far back its second operand is."""
    graph = torch.fx.Graph()
    values, constants = [graph.placeholder("x")], set()
    for kind, back in steps:
        other = values[-1 - back % len(values)]
        if kind == "constant":
            other = graph.call_function(torch.ones, (1,))
            constants.add(other)
        elif kind == "tuple":
            other = graph.call_function(operator.getitem, (graph.call_function(torch.unbind, (other,)), 0))
        values.append(graph.call_function(torch.add, (values[-1], other)))
    for node in graph.nodes:
        node.meta["val"] = [torch.ones(1)] if node.target is torch.unbind else torch.ones(1)
    return list(graph.nodes)[1:], constants


@given(
    st.lists(st.tuples(st.sampled_from(["plain", "constant", "tuple"]), st.integers(0, 5)), min_size=1, max_size=60),
    st.integers(1, 40),
)
def test_pieces_keep_the_order_and_pass_on_only_runtime_tensors(steps, most):
    nodes, constants = build(steps)
    pieces = split_oversized(nodes, most, constants)
    assert all(pieces) and [node for piece in pieces for node in piece] == nodes
    assert len(nodes) > most or len(pieces) == 1
    for piece in pieces:
        sources = {source for node in piece for source in node.all_input_nodes} - set(piece)
        assert sources and not any(source in constants or source.target is torch.unbind for source in sources)


def test_cuts_fall_between_residual_blocks():
    nodes, constants = build([("plain", 0), ("plain", 0), ("plain", 0), ("plain", 3)] * 25)
    pieces = split_oversized(nodes, 40, constants)
    assert [len(piece) for piece in pieces] == [32, 32, 36]
