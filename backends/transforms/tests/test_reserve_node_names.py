import pytest
import torch
from torch import nn
from torch.fx import GraphModule

from etnpu.backends.transforms.utils import reserve_node_names


class NamedLikeOps(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.full((2,), 3.0)  # becomes a lifted constant

    def forward(self, input, mul):
        chosen = torch.cond(input.sum() > 0, lambda a, b: a * b, lambda a, b: a + b, (input, mul))
        return chosen * mul * self.scale


@pytest.fixture
def program():
    return torch.export.export(NamedLikeOps(), (torch.ones(2), torch.ones(2)))


def graphs_of(program):
    return [module.graph for module in program.graph_module.modules() if isinstance(module, GraphModule)]


def test_nothing_is_renamed(program):
    before = [[node.name for node in graph.nodes] for graph in graphs_of(program)]
    reserve_node_names(program.graph_module)
    assert [[node.name for node in graph.nodes] for graph in graphs_of(program)] == before
    assert {"input", "mul", "c_scale"} <= set(before[0])


def test_a_new_node_gets_no_name_in_use_in_any_graph(program):
    reserve_node_names(program.graph_module)
    assert len(graphs_of(program)) == 3
    for graph in graphs_of(program):
        taken = {node.name for node in graph.nodes} | {node.target for node in graph.find_nodes(op="placeholder")}
        source = next(iter(graph.nodes))
        with graph.inserting_before(graph.output_node()):
            added = {graph.create_node("call_function", torch.neg, (source,), name=name).name for name in sorted(taken)}
        assert not added & taken
        graph.lint()
