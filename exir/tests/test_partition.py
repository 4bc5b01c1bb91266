import itertools
import operator

import networkx as nx
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.fx import Graph

from etnpu.exir.backend.runtime_inputs import find_runnable_partitions, reads_runtime_input
from etnpu.exir.partition import USERS_CUT, constant_only_nodes, find_partitions, tuple_producer
from etnpu.exir.tests.graphs import dequantize_per_tensor, graphs, op


def cut(*_):
    """Stands for the op with which a user shards a model."""


cut.__name__ = USERS_CUT


def search(drawn):
    return find_partitions(drawn.graph, drawn.supported.__contains__, is_constant=drawn.is_weight)


def contracted(graph, group_of):
    edges = ((group_of.get(s, s), group_of.get(n, n)) for n in graph.nodes for s in n.all_input_nodes)
    return nx.DiGraph((a, b) for a, b in edges if a != b)


def numbered(partitions):
    return {node: i for i, nodes in enumerate(partitions) for node in nodes}


@settings(max_examples=300)
@given(graphs(max_ops=12))
def test_partitions_hold_the_supported_nodes_in_an_order_that_runs(drawn):
    partitions = search(drawn)
    group_of = numbered(partitions)
    assert all(partitions)
    assert sum(map(len, partitions)) == len(drawn.supported) and group_of.keys() == drawn.supported
    assert all(group_of[n] == group_of[tuple_producer(n)] for n in group_of if tuple_producer(n))
    ordered = contracted(drawn.graph, group_of)
    nx.add_path(ordered, range(len(partitions)))
    assert nx.is_directed_acyclic_graph(ordered)


@settings(max_examples=300)
@given(graphs(max_ops=8))
def test_no_acyclic_grouping_has_fewer_partitions(drawn):
    fewer = len(search(drawn)) - 1
    ops = [node for node in drawn.graph.nodes if node in drawn.supported and not tuple_producer(node)]
    for groups in itertools.product(range(fewer), repeat=len(ops)) if ops else ():
        group_of = dict(zip(ops, groups))
        group_of |= {node: group_of[tuple_producer(node)] for node in drawn.supported if tuple_producer(node)}
        assert not nx.is_directed_acyclic_graph(contracted(drawn.graph, group_of))


@settings(max_examples=300)
@given(graphs(max_ops=12))
def test_constants_and_dequantizes_go_with_their_first_consumer(drawn):
    group_of = numbered(search(drawn))
    constants = constant_only_nodes(drawn.graph.nodes, drawn.is_weight)
    for node in group_of:
        movable = (node in constants and not tuple_producer(node)) or node.target is dequantize_per_tensor
        if movable and node.users and all(user in group_of for user in node.users):
            assert group_of[node] == min(group_of[user] for user in node.users)


@settings(max_examples=300)
@given(graphs(max_ops=12))
def test_the_drop_keeps_every_node_that_an_input_reaches(drawn):
    partitions = find_runnable_partitions(drawn.graph, drawn.supported.__contains__, drawn.is_weight)
    constants = constant_only_nodes(drawn.graph.nodes, drawn.is_weight)
    assert drawn.supported - constants <= numbered(partitions).keys() <= drawn.supported
    assert all(reads_runtime_input(partition, drawn.is_weight) for partition in partitions)
    assert len(partitions) <= len(search(drawn))
    assert nx.is_directed_acyclic_graph(contracted(drawn.graph, numbered(partitions)))


def test_each_op_is_asked_about_once_and_a_getitem_never():
    graph = Graph()
    pair = graph.call_function(op, (graph.placeholder("x"),))
    part = graph.call_function(operator.getitem, (pair, 0))
    last = graph.call_function(op, (part,))
    graph.output(last)
    asked = []
    assert find_partitions(graph, lambda node: asked.append(node) or True) == [[pair, part, last]]
    assert asked == [pair, last]


def test_a_chain_deeper_than_the_recursion_limit():
    graph = Graph()
    chain = [graph.placeholder("x")]
    for _ in range(5000):
        chain.append(graph.call_function(op, (chain[-1],)))
    graph.output(chain[-1])
    on_cpu = set(chain[10::10])
    assert find_partitions(graph, lambda node: node not in on_cpu) == [chain[i : i + 9] for i in range(1, 5000, 10)]


def handed_over(group_of):
    """The bytes that leave one partition for another."""
    crossing = (n for n in group_of if any(group_of.get(user, group_of[n]) != group_of[n] for user in n.users))
    return sum(node.meta["val"].numel() for node in crossing)


@pytest.mark.slow
@settings(max_examples=300)
@given(graphs(max_ops=12), st.randoms(use_true_random=False))
def test_sizes_and_cuts_move_ops_but_add_no_partition_and_no_cycle(drawn, random):
    fewest = len(search(drawn))
    for node in drawn.graph.nodes:
        node.meta["val"] = torch.empty(random.choice([1, 10, 100]), device="meta")
        if node.target is op and node not in drawn.supported and random.random() < 0.5:
            node.target = cut
    partitions = search(drawn)
    group_of = numbered(partitions)
    assert len(partitions) == fewest and all(partitions) and group_of.keys() == drawn.supported
    assert all(group_of[n] == group_of[tuple_producer(n)] for n in group_of if tuple_producer(n))
    ordered = contracted(drawn.graph, group_of)
    nx.add_path(ordered, range(len(partitions)))
    assert nx.is_directed_acyclic_graph(ordered)


def around(cpu_op, side_sizes):
    """Two partitions, and a chain that comes after the CPU op, from the first one's result to the second."""
    graph = Graph()
    first = graph.call_function(op, (graph.placeholder("x"),))
    on_cpu, chain = graph.call_function(cpu_op, (first,)), [first]
    for _ in side_sizes:
        chain.append(graph.call_function(op, (chain[-1],)))
    graph.output(graph.call_function(op, (on_cpu, chain[-1])))
    for node, size in zip(chain, [1000, *side_sizes]):
        node.meta["val"] = torch.empty(size, device="meta")
    return chain, numbered(find_partitions(graph, lambda node: node is not on_cpu))


@given(st.lists(st.integers(1, 400), min_size=1, max_size=6))
def test_a_chain_is_cut_at_its_smallest_value(sizes):
    _, group_of = around(op, sizes)
    assert handed_over(group_of) == min(sizes)


def test_what_follows_a_users_cut_stays_behind_it_whatever_its_size():
    chain, group_of = around(cut, [1, 1])
    assert [group_of[node] for node in chain] == [0, 1, 1]
