"""Activations whose quantized range does not clamp where they do."""

import pytest
import torch
from executorch import exir
from executorch.backends.arm.common.annotation_meta import ArmAnnotationInfo
from executorch.backends.arm.constants import QUANT_PER_TENSOR_OP as Q
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.dialects._ops import ops
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.fx import Graph, GraphModule
from torch.nn import functional as F

from etnpu.backends.arm._passes.unfuse_activations import unfuse_activations
from etnpu.backends.arm.tests import harness
from etnpu.exir.tests.toy import Net, assert_matches

aten = ops.edge.aten
VALUES = torch.linspace(-40, 40, 1601).view(-1, 1)


def conv():
    return nn.Conv2d(4, 4, 1)


def linear_then(bounds, encoding):
    graph = Graph()
    x, weight = graph.placeholder("x"), graph.placeholder("weight")
    linear = graph.call_function(aten.linear.default, (x, weight))
    linear.meta |= {"val": VALUES, "custom": {ArmAnnotationInfo.CUSTOM_META_KEY: {"quantized": True}}}
    activation = graph.call_function(aten.hardtanh.default if bounds else aten.relu.default, (linear, *bounds))
    graph.output(graph.call_function(Q, (activation, *encoding)))
    return GraphModule(nn.Module(), graph)


@settings(max_examples=100)
@given(
    st.sampled_from([(), (0.0, 6.0), (0.0, 1.0), (-1.0, 1.0)]),
    st.floats(0.002, 0.2),
    st.sampled_from([-128, -128, -127, -20, 0, 90]),
)
def test_either_saturation_does_the_work_or_the_activation_stays(bounds, scale, zero_point):
    encoding = (scale, zero_point, -128, 127, torch.int8)
    module = linear_then(bounds, encoding)
    wanted = module(VALUES, torch.ones(1, 1))
    if unfuse_activations(module):
        module.recompile()
        assert torch.equal(module(VALUES, torch.ones(1, 1)), wanted)
        assert not unfuse_activations(module)
    else:
        assert torch.equal(Q(VALUES, *encoding), wanted)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["tosa-int", "u85"])
def test_activations_survive_a_shared_range(installed, mode):
    def f(m, a, b, c, d):
        return (
            torch.cat([a, m.a(a).relu()], 1),
            torch.cat([b, F.hardtanh(m.b(b), 0, 0.5)], 1),
            torch.stack([c, m.linear(c).relu()]),
            torch.where(d > 0, d - 2, m.depthwise(d).relu_()),
        )

    module = Net(f, a=conv(), b=conv(), linear=nn.Linear(5, 5), depthwise=nn.Conv2d(4, 4, 3, padding=1, groups=4))
    harness.check(module, tuple(torch.randn(1, 4, 3, 5) for _ in "abcd"), mode, whole=True, tolerance=0.03)


def test_a_range_of_its_own_needs_no_clamp(installed):
    module = nn.Sequential(conv(), nn.ReLU(), conv(), nn.ReLU6())
    assert "CLAMP" not in harness.tosa_ops(harness.check(module, (torch.randn(1, 4, 3, 5),), "tosa-int", whole=True))


def test_a_program_that_is_lowered_without_a_manager_keeps_its_relu(installed):
    module, inputs = Net(lambda m, x: torch.cat([x, m.a(x).relu()], 1), a=conv()), (torch.randn(1, 4, 3, 5),)
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    edge = exir.to_edge(harness.export(module, inputs, "tosa-int"), compile_config=config)
    lowered = to_backend(edge.exported_program(), harness.partitioner("tosa-int"))
    got = harness.run(exir.EdgeProgramManager(lowered, compile_config=config), inputs)[0]
    assert_matches(got, [module(*inputs)], 0.03)
