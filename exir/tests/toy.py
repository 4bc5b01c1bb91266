"""Small models written as functions, and the comparison with eager that every backend's tests use."""

import torch
from torch import nn

FP16_MAX = 65504


class Fn(nn.Module):
    """Fn(f) runs f(*inputs)."""

    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, *inputs):
        return self.f(*inputs)


class Net(Fn):
    """Net(f, **parts) runs f(self, *inputs). Plain tensors among the parts become buffers."""

    def __init__(self, f, **parts):
        super().__init__(f)
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def forward(self, *inputs):
        return self.f(self, *inputs)


def param(*shape):
    return nn.Parameter(torch.randn(*shape))


def assert_matches(got, wanted, tolerance):
    """Integers must be exact, and floats within `tolerance` of each output's largest finite value."""
    assert len(got) >= len(wanted)
    for ours, eager in zip(got[-len(wanted) :], wanted):  # Mutated buffers come first.
        allowed = 0.0
        if eager.is_floating_point() and eager.numel():
            allowed = tolerance * max(float(eager.nan_to_num(0, 0, 0).abs().max()), 1e-6)
            saturated = eager.isinf() & (ours * eager.sign() >= FP16_MAX)  # HTP's infinity
            ours = torch.where(saturated, eager, ours) if ours.dtype == eager.dtype else ours
        torch.testing.assert_close(ours, eager, rtol=0, atol=allowed, check_stride=False)


def cpu_nodes(edge, method="forward"):
    nodes = [n for n in edge.exported_program(method).graph.nodes if n.op == "call_function"]
    return [n for n in nodes if n.target.__name__ not in ("executorch_call_delegate", "getitem")]


def cpu_ops(edge, method="forward"):
    return [n.target.__name__ for n in cpu_nodes(edge, method)]


def delegates(edge, method="forward"):
    root = edge.exported_program(method).graph_module
    return [m for m in root.modules() if hasattr(m, "processed_bytes")]


def delegated_ops(edge, method="forward"):
    graphs = [d.original_module.graph for d in delegates(edge, method)]
    return [n.target.__name__ for graph in graphs for n in graph.nodes if n.op == "call_function"]
