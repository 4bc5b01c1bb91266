import torch

from etnpu.exir.graph.stored import Stored


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((2,), 2.0))
        self.register_buffer("offset", torch.full((2,), 3.0), persistent=False)
        self.register_buffer("total", torch.full((2,), 4.0))

    def forward(self, x):
        self.total.add_(x)
        return self.total * self.weight + self.offset


def kinds(stored, graph):
    tests = {"weight": stored.is_weight, "state": stored.is_state, "input": stored.is_input}
    return {
        stored.name(node) or node.name: (kind, None if (tensor := stored.tensor(node)) is None else tensor[0].item())
        for node in graph.nodes
        for kind, holds in tests.items()
        if holds(node)
    }


def test_lifted_and_unlifted_graphs_sort_their_values_alike():
    wanted = {"weight": ("weight", 2), "offset": ("weight", 3), "total": ("state", 4), "x": ("input", None)}
    program = torch.export.export(Counter(), (torch.ones(2),))
    functional, module = program.run_decompositions({}), program.module()

    def is_written(node):
        return any(user.target is torch.ops.aten.add_.Tensor and user.args[0] is node for user in node.users)

    assert kinds(Stored.of(functional), functional.graph) == wanted
    assert kinds(Stored.of(program, is_written), program.graph) == wanted
    assert kinds(Stored(module, is_written=is_written), module.graph) == wanted
