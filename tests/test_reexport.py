"""A program that is made again without a trace is the one that `torch.export` would give."""

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn

from etnpu._quantize.graph import plain_graph
from etnpu._reexport import export_like

STEPS = {
    "linear": lambda m, x: m.linear(x),
    "tied": lambda m, x: m.tied(x),
    "constant": lambda m, x: x * m.constant,
    "state": lambda m, x: x + m.total.add_(x.detach()),
    "in place": lambda m, x: (x + 1).t_().relu_(),
    "several": lambda m, x: x.sort().values.t(),
    "codes": lambda m, x: torch.ops.quantized_decomposed.dequantize_per_tensor.default(
        torch.ops.quantized_decomposed.quantize_per_tensor.default(x, 0.05, 3, -128, 127, torch.int8),
        *(0.05, 3, -128, 127, torch.int8),
    ),
}


class Steps(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.linear, self.tied, self.constant = steps, nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(4)
        self.tied.weight = self.linear.weight
        self.register_buffer("total", torch.zeros(4, 4))

    def forward(self, x, *, linear):
        for step in self.steps:
            x = STEPS[step](self, x)
        return {"sum": x + linear, "rest": [x, linear]}


def ops_of(program):
    values = ((node.target, node.meta["val"]) for node in program.graph.nodes if node.op == "call_function")
    return [(op, value.shape, value.stride(), value.dtype) for op, value in values if isinstance(value, torch.Tensor)]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=6))
@torch.no_grad()
def test_it_has_the_ops_the_signature_and_the_results_of_a_trace(steps):
    sample = (torch.randn(4, 4),), {"linear": torch.randn(4, 4)}
    program = torch.export.export(model := Steps(steps), *sample)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.export, "export")
        again = export_like(plain_graph(program), program, sample)
    assert ops_of(again) == ops_of(program)
    assert again.graph_signature.user_inputs == program.graph_signature.user_inputs
    module = again.run_decompositions().module()
    for _ in range(2):
        before = model.total.clone()
        got, after = module(*sample[0], **sample[1]), model.total.clone()
        model.total.copy_(before)
        torch.testing.assert_close(got, model(*sample[0], **sample[1]))
        torch.testing.assert_close(after, model.total)


def test_dynamic_sizes_stay_dynamic():
    sample = (torch.randn(3, 4),), {}
    program = torch.export.export(nn.Linear(4, 2), *sample, dynamic_shapes=[{0: torch.export.Dim("rows", max=9)}])
    assert export_like(plain_graph(program), program, sample).module()(torch.randn(7, 4)).shape == (7, 2)
