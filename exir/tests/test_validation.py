"""Validation and re-splitting, on random graphs with random de-tagging."""

import itertools

import networkx as nx
import pytest
from hypothesis import given, settings, strategies as st
from torch.fx import Graph

from etnpu.exir.backend.resplit import find_regions, resplit
from etnpu.exir.validation import find_cycle, validate_partitions


def op(*sources):
    pass


def build(*sources):
    """Node 0 is the input, and node i reads the nodes sources[i - 1]."""
    graph = Graph()
    nodes = [graph.placeholder("x")]
    for indices in sources:
        nodes.append(graph.create_node("call_function", op, tuple(nodes[i] for i in indices), name=f"n{len(nodes)}"))
    graph.output([node for node in nodes if not node.users])
    return graph, nodes


@st.composite
def graphs(draw, max_ops):
    count = draw(st.integers(1, max_ops))
    graph, nodes = build(*(draw(st.sets(st.integers(max(0, i - 4), i), max_size=3)) for i in range(count)))
    return graph, nodes[1:]


@st.composite
def detagged(draw, max_ops):
    """A graph, the nodes that are still tagged, and the edges between them that must not be cut."""
    graph, ops = draw(graphs(max_ops))
    members = {node for node in ops if draw(st.integers(0, 3))}
    edges = [(s, n) for n in ops for s in n.all_input_nodes if {s, n} <= members]
    return graph, members, {edge for edge in edges if not draw(st.integers(0, 2))}


def is_acyclic(graph, partitions):
    place = {node: number for number, partition in enumerate(partitions) for node in partition}
    edges = [(place.get(s, s), place.get(n, n)) for n in graph.nodes for s in n.all_input_nodes]
    return nx.is_directed_acyclic_graph(nx.DiGraph((a, b) for a, b in edges if a != b))


def groupings(regions, count):
    for places in itertools.product(range(count), repeat=len(regions)):
        yield [[n for region, place in zip(regions, places) if place == i for n in region] for i in range(count)]


@settings(max_examples=300)
@given(graphs(14), st.data())
def test_a_cycle_is_found_exactly_when_there_is_one_and_is_a_real_path(case, data):
    graph, ops = case
    place = {node: data.draw(st.sampled_from([None, 0, 1, 2])) for node in ops}
    partitions = [[node for node in ops if place[node] == number] for number in range(3)]
    path = find_cycle(graph, partitions)
    assert (path is None) == is_acyclic(graph, partitions)
    if path:
        assert place[path[0]] == place[path[-1]] is not None
        assert any(place[node] != place[path[0]] for node in path)
        for source, user in itertools.pairwise(path):
            assert user in source.users or place[source] == place[user] is not None


def test_two_partitions_that_are_each_valid_can_wait_for_each_other():
    graph, n = build([0], [0], [1], [2])
    first, second = [n[1], n[4]], [n[2], n[3]]
    assert find_cycle(graph, [first]) is find_cycle(graph, [second]) is None
    assert set(find_cycle(graph, [first, second])) == set(n[1:])


def test_the_error_gives_the_path():
    graph, n = build([0], [1], [2])
    with pytest.raises(
        ValueError, match=r"(?s)partition 0: node 'n1'.*no partition: node 'n2'.*partition 0: node 'n3'"
    ):
        validate_partitions(graph, [[n[1], n[3]]])


def test_malformed_partitions_are_refused():
    graph, n = build([0])
    with pytest.raises(ValueError, match="is in partitions 0 and 1"):
        validate_partitions(graph, [[n[1]], [n[1]]])
    with pytest.raises(ValueError, match="not in the graph"):
        validate_partitions(graph, [build([0])[1][1:]])


def test_a_long_chain_needs_no_recursion():
    graph, n = build(*([i] for i in range(3000)))
    assert find_cycle(graph, [[n[1], n[-1]]]) == n[1:]
    assert len(resplit(graph, {*n[1:-2], n[-1]}, lambda source, user: True)) == 2


@settings(max_examples=300)
@given(detagged(20), st.data())
def test_resplit_is_valid_and_keeps_every_member(case, data):
    graph, members, glued = case
    followers = {node for node in graph.nodes if node in members and data.draw(st.booleans())}
    partitions = resplit(graph, members, lambda *edge: edge in glued, followers=followers)
    assert all(partitions)
    assert sorted(itertools.chain(*partitions)) == sorted(members)
    assert is_acyclic(graph, partitions)
    place = {node: number for number, partition in enumerate(partitions) for node in partition}
    can_be_whole = is_acyclic(graph, find_regions(members, lambda *edge: edge in glued))
    assert all(place[source] == place[user] for source, user in glued if can_be_whole or len(source.users) == 1)


@settings(max_examples=200)
@given(detagged(9))
def test_no_valid_grouping_has_fewer_partitions(case):
    graph, members, glued = case
    count = len(resplit(graph, members, lambda *edge: edge in glued))
    if count > 1:
        regions = find_regions(members, lambda *edge: edge in glued)
        assert not any(is_acyclic(graph, grouping) for grouping in groupings(regions, count - 1))


def test_a_follower_goes_to_its_consumer():
    graph, n = build([0], [1], [0], [2, 3])
    members = {n[1], n[3], n[4]}
    assert resplit(graph, members, lambda *edge: False) == [[n[1], n[3]], [n[4]]]
    assert resplit(graph, members, lambda *edge: False, followers={n[3]}) == [[n[1]], [n[3], n[4]]]
