import collections

import pytest
import torch
from executorch import exir
from executorch.backends.qualcomm import _passes as stock
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.utils.constants import QCOM_PASS_ACTIVATE_KEY
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

from etnpu.backends.qualcomm.tests.harness import check, lower, run, specs
from etnpu.exir.tests.toy import Net, assert_matches, cpu_ops, delegated_ops, delegates

pytestmark = pytest.mark.usefixtures("installed")


@pytest.fixture
def model():
    torch.manual_seed(0)
    parts = {"conv": nn.Conv1d(4, 8, 3), "norm": nn.BatchNorm1d(8), "fc": nn.Linear(6, 4)}
    return Net(lambda m, x: m.fc(m.norm(m.conv(x)).relu().roll(1, 2)) * 0.5, **parts).eval(), (torch.randn(1, 4, 8),)


@pytest.fixture
def pass_runs(monkeypatch):
    runs = collections.Counter()

    def counting(call):
        return lambda self, module: runs.update([type(self).__name__]) or call(self, module)

    for counted in (stock.DecomposeRoll, stock.I64toI32, stock.Remove0DTensor):
        monkeypatch.setattr(counted, "__call__", counting(counted.__call__))
    return runs


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_both_entry_points_give_the_same_delegate(model, mode):
    plain, own = (check(*model, mode, plain=plain, whole=True) for plain in (True, False))
    assert delegated_ops(plain) == delegated_ops(own)
    torch.testing.assert_close(run(plain, model[1]), run(own, model[1]), rtol=0, atol=0)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("plain", [True, False])
def test_no_pass_runs_twice(model, pass_runs, plain):
    lower(*model, plain=plain)
    assert pass_runs == {"DecomposeRoll": 1, "I64toI32": 1, "Remove0DTensor": 1}


def test_passes_job_and_dep_table_still_decide(model, pass_runs):
    manager = get_qnn_pass_manager_cls(QnnPartitioner(specs()).backend)
    job = manager.get_capture_program_passes()
    job[stock.Remove0DTensor][QCOM_PASS_ACTIVATE_KEY] = False
    check(*model, passes_job=job, dep_table=manager.get_passes_dependency_for_capture_program())
    assert pass_runs == {"DecomposeRoll": 1, "I64toI32": 1}


@torch.no_grad()
def test_the_callers_program_is_unchanged_and_lowers_again(model):
    net, inputs = model
    program = torch.export.export(net, inputs)
    before = str(program), {name: weight.clone() for name, weight in program.state_dict.items()}
    for _ in range(2):
        edge = exir.to_edge_transform_and_lower(program, partitioner=[QnnPartitioner(specs())])
        assert_matches(run(edge, inputs)[0], [net(*inputs)], 0.01)
    assert str(program) == before[0]
    torch.testing.assert_close(dict(program.state_dict), before[1], rtol=0, atol=0)


@pytest.mark.slow
@torch.no_grad()
def test_xnnpack_is_offered_the_leftovers_whole(model):
    net, inputs = model
    partitioners = [QnnPartitioner(specs(), skip_node_op_set={"aten.linear.default"}), XnnpackPartitioner()]
    edge = exir.to_edge_transform_and_lower(torch.export.export(net, inputs), partitioner=partitioners)
    (xnnpack,) = (d for d in delegates(edge) if d.backend_id == "XnnpackBackend")
    assert "aten.linear.default" in str(xnnpack.original_module.graph)
    assert cpu_ops(edge) == []
    assert_matches(run(edge, inputs)[0], [net(*inputs)], 0.01)


class NamedLikeOpsAndConstants(nn.Module):
    def forward(self, input, mul, _tensor_constant_0, _lifted_tensor_constant0):
        return torch.roll(input * 2, 1, 1) * mul + _tensor_constant_0 * 3.0 - (_lifted_tensor_constant0 - 2.0)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("plain", "mode"), [(True, "fp16"), (False, "fp16"), (False, "8a8w")])
def test_inputs_may_have_the_names_that_passes_give(plain, mode):
    check(NamedLikeOpsAndConstants(), tuple(torch.randn(4, 2, 8)), mode, plain=plain, whole=True)


def test_a_dialect_check_that_was_asked_for_is_not_dropped_silently(model):
    program, config = torch.export.export(*model), exir.EdgeCompileConfig(_check_ir_validity=True)
    with pytest.warns(UserWarning, match="_check_ir_validity=True, which is ignored"):
        edge = exir.to_edge_transform_and_lower(program, partitioner=[QnnPartitioner(specs())], compile_config=config)
    assert config._check_ir_validity and len(delegates(edge)) == 1
