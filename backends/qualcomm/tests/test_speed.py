"""The speed-ups change neither the graphs that HTP gets nor its answers."""

import copy

import pytest
import torch
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from torch import nn

import etnpu
from etnpu.backends.qualcomm.tests import harness
from etnpu.backends.qualcomm.utils.speed import QNN_SPEEDUPS, copy_for_preprocess
from etnpu.exir.tests.same_graph import differences
from etnpu.exir.tests.toy import Net, cpu_ops, delegates

pytestmark = pytest.mark.usefixtures("installed")


def _forward(m, x):
    y = m.depthwise(m.norm(m.conv(x)).relu_()).flatten(2)
    y = y + (y @ y.transpose(1, 2) * 0.5).softmax(-1) @ y
    return m.linear(torch.erf(m.conv1d(y)) + 1) * 2


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("mode", "plain"), [("fp16", True), ("8a8w", False)])
def test_same_graphs_and_answers_without_the_speedups(mode, plain):
    convs = {"conv": nn.Conv2d(2, 4, 3), "depthwise": nn.Conv2d(4, 4, 1, groups=4), "conv1d": nn.Conv1d(4, 4, 1)}
    model, inputs = Net(_forward, norm=nn.BatchNorm2d(4), linear=nn.Linear(4, 3), **convs), (torch.randn(1, 2, 4, 4),)
    weights = copy.deepcopy(model.state_dict())
    lowered = []
    for names in ((), QNN_SPEEDUPS):
        with etnpu.installed(speedups=dict.fromkeys(names, False)):
            lowered.append(harness.lower(model, inputs, mode, plain=plain, skip_node_op_set={"aten.erf.default"}))
    fast, slow = lowered
    assert len(delegates(fast)) == 2
    assert not differences(slow.exported_program(), fast.exported_program())
    torch.testing.assert_close(harness.run(fast, inputs), harness.run(slow, inputs), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_the_copy_for_preprocess_shares_only_the_weights():
    program = torch.export.export(nn.Linear(2, 2), (torch.randn(1, 2),))
    duplicate = copy_for_preprocess(None, program, [])
    assert duplicate.state_dict["weight"] is program.state_dict["weight"]
    assert duplicate.state_dict is not program.state_dict
    assert set(duplicate.graph.nodes).isdisjoint(program.graph.nodes)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_a_partition_too_large_to_compile_quickly_is_cut_and_stays_on_htp(mode):
    etnpu.install(max_delegate_ops=20)
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Conv2d(4, 4, 1), nn.ReLU())))
    for conv in model[::2]:  # Otherwise the input's part in the answer fades.
        conv.weight.data = torch.eye(4).roll(1, 0)[..., None, None] + conv.weight.data / 8
        conv.bias.data /= 8
    edge = harness.check(model, (torch.randn(1, 4, 3, 3),), mode, whole=False)
    assert len(delegates(edge)) > 1 and cpu_ops(edge) == []


def test_a_compile_spec_that_is_read_once_is_each_readers_own():
    (spec,) = harness.specs()
    flatbuffer_to_option(spec.value).backend_options.htp_options.max_sf_buf_size = 7
    assert flatbuffer_to_option(spec.value).backend_options.htp_options.max_sf_buf_size == 0
