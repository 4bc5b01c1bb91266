"""Each rule's own samples, on the TOSA reference model."""

import pytest
import torch
from executorch.backends.arm._passes import DecomposeErfinvPass

from etnpu.backends.arm._passes.ops import RULES
from etnpu.backends.arm.tests.harness import check, cpu_compute_ops
from etnpu.exir.backend.reasons import Cause, cpu_reason
from etnpu.exir.tests.toy import Fn, cpu_nodes, delegates

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.filterwarnings("error:Arm's backend failed")]

RUNS = [
    pytest.param(rule, sample, mode, id=f"{rule.name}{i or ''}-{mode}")
    for rule in RULES.rules.values()
    for i, sample in enumerate(rule.samples)
    for mode in sample.modes
]


@pytest.mark.parametrize(("rule", "sample", "mode"), RUNS)
def test_the_sample_is_right(rule, sample, mode):
    check(*sample.example(), mode, whole=sample.whole)


@pytest.mark.faults
@pytest.mark.parametrize("name", RULES.rules)
def test_the_fault_is_still_there_without_the_rule(name):
    with pytest.raises(Exception), RULES.without(name):  # noqa: B017
        for sample in RULES.rules[name].samples:
            for mode in sample.modes:
                check(*sample.example(), mode, whole=sample.whole)


@pytest.mark.parametrize("mode", ["tosa-fp", "tosa-int", "u55"])
def test_an_op_that_a_pass_fails_on_is_left_on_the_cpu(mode, monkeypatch):
    def failing(self, module):
        if any("tanh" in str(node.target) for node in module.graph.nodes):
            raise ValueError("planted")
        return stock(self, module)

    stock = DecomposeErfinvPass.__call__
    monkeypatch.setattr(DecomposeErfinvPass, "__call__", failing)
    with pytest.warns(UserWarning, match=r"(?s)aten\.tanh.*toy\.py:\d+.*planted"):
        edge = check(Fn(lambda x: (x + x).tanh().abs()), (torch.randn(8),), mode)
    assert (len(delegates(edge)), cpu_compute_ops(edge)) == (2, ["aten.tanh.default"])
    assert Cause.COMPILE_FAILED in {cpu_reason(node).cause for node in cpu_nodes(edge)}


def test_quantizing_keeps_int64_outputs_and_indices():
    module = Fn(lambda x, i: (i + 1, x.take(i) * 2, x.take_along_dim(i, 0)))
    check(module, (torch.randn(8), torch.randint(8, (3,))), "tosa-int")
