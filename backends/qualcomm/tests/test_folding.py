"""Constant folding through ExecuTorch's entry points, on the emulator."""

import copy

import pytest
import torch
from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn
from torch import nn

import etnpu
from etnpu.backends.qualcomm.tests.harness import check, run, specs
from etnpu.exir.tests.toy import Fn, Net, assert_matches, delegated_ops


@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_an_infinity_that_is_discarded_never_reaches_the_quantizer(installed, mode):
    def add_buckets(m, x):
        position = torch.arange(12)
        far = (6 + (torch.log(position / 6) * 4).long()).clamp(max=11)
        return x + m.table(torch.where(position < 6, position, far))

    edge = check(Net(add_buckets, table=nn.Embedding(12, 4)), (torch.randn(12, 4),), mode, whole=True)
    assert "aten.log.default" not in delegated_ops(edge)


@pytest.mark.parametrize("mode, plain", [("fp16", True), ("8a8w", False)])
def test_weight_norm_lowers_and_the_module_is_unchanged(installed, mode, plain):
    model = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3))
    before = copy.deepcopy(model.state_dict())
    check(model, (torch.randn(1, 4, 16),), mode, whole=True, plain=plain)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_mutable_buffer_changes_between_calls(installed):
    def accumulate(m, x, is_first):  # The runtime does not initialize a mutable buffer.
        result = x + torch.where(is_first, 0.0, m.total.tanh())
        m.total.copy_(result)
        return result * 2

    batches = [(torch.randn(4), torch.tensor([call == 0])) for call in range(3)]
    check(Net(accumulate, total=torch.zeros(4)), batches[0], more_inputs=batches[1:])


@pytest.mark.parametrize("fold", [True, False])
def test_the_switch(fold):
    with etnpu.installed(fold_constants=fold):
        edge = check(Fn(lambda x: x + torch.arange(4.0).sin()), (torch.randn(4),), whole=True)
    assert ("aten.sin.default" in delegated_ops(edge)) != fold


def test_the_switch_takes_only_a_bool():
    with pytest.raises(TypeError, match="fold_constants must be True or False"):
        etnpu.install(fold_constants="no")


@torch.no_grad()
def test_each_method_gets_its_own_constants(installed):
    shared, x = nn.Linear(4, 4), torch.randn(1, 4)
    modules = {
        "sin": Net(lambda m, x: m.fc(x) + torch.arange(4.0).sin() * m.fc.bias, fc=shared),
        "cos": Net(lambda m, x: m.fc(x) + torch.arange(4.0).cos() * m.fc.bias, fc=shared),
    }
    edge = to_edge_transform_and_lower_to_qnn(modules, dict.fromkeys(modules, (x,)), dict.fromkeys(modules, specs()))
    for name, module in modules.items():
        assert_matches(run(edge, (x,), method=name)[0], [module(x)], 0.01)
