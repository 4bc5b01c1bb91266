"""State and dynamic shapes on the HTP emulator."""

import pytest
import torch
from executorch import exir
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.exir.backend.backend_api import to_backend
from executorch.runtime import Runtime
from torch import nn

import etnpu
from etnpu.backends.qualcomm.tests.harness import check, specs
from etnpu.exir.tests.toy import Net, delegates

pytestmark = pytest.mark.usefixtures("installed")


def by_index(m, x, position):
    m.cache[:, position] = x.tanh()
    return m.cache.sum(1)


def by_index_copy(m, x, position):
    m.length.copy_(position[0])
    return m.cache.index_copy_(1, torch.arange(1) + m.length, x.tanh()).sum(1)


def by_slice(m, x, position):
    m.cache[:, 2:3] = x.tanh()
    return m.cache.sum(1)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("mode", ["fp16", "16a8w"])
@pytest.mark.parametrize("write", [by_index, by_index_copy, by_slice])
def test_only_the_new_rows_of_a_cache_leave_its_delegate(write, mode):
    # The quantizer's ranges follow the first sample, so that has the extremes, as do two columns of the cache.
    cache, written = torch.randn(2, 64, 4) / 32 + torch.tensor([0, 0, 0.1, -0.1]), torch.tensor([1, 1, 0, 0])
    model = Net(write, cache=cache, length=torch.tensor(0))
    first = torch.tensor([3.0, -3, 0, 0]).repeat(2, 1, 1), torch.tensor([0])
    later = (5, 1, -2 if write is by_index else 5)
    more = [((torch.rand(2, 1, 4) - 0.5) * written, torch.tensor([at])) for at in later]
    edge = check(model, first, mode, whole=False, more_inputs=more, calibration=more, tolerance=0.01)
    report = etnpu.report(edge)
    assert report.fully_delegated
    assert report.delegates[0].output_bytes < 100 and report.delegates[0].input_bytes >= model.cache.nbytes // 2
    last = edge.to_executorch().exported_program().graph
    assert all(n.meta["val"].numel() == 1 for n in last.nodes if n.target is torch.ops.aten.copy_.default)


@pytest.mark.parametrize("route", ["manager", "function"])
@torch.no_grad()
def test_each_load_starts_from_the_first_value_after_to_backend(route):
    x = torch.ones(2, 4)
    edge = exir.to_edge(torch.export.export(Net(lambda m, x: m.total.add_(x) * x, total=x * 3), (x,)))
    if route == "manager":
        edge = edge.to_backend(QnnPartitioner(specs()))
    else:
        edge = exir.EdgeProgramManager(to_backend(edge.exported_program(), QnnPartitioner(specs())))
    assert len(delegates(edge)) == 1
    pte = edge.to_executorch().buffer
    programs = [Runtime.get().load_program(pte) for _ in range(2)]
    first, second = (program.load_method("forward") for program in programs)
    assert [method.execute([x])[0].mean().round() for method in (first, first, second)] == [4, 5, 4]


def test_no_delegate_only_converts_values_for_dynamic_ops():
    model = Net(lambda m, x, bias: m.layer(x) + bias.float().view(1, 8), layer=nn.Linear(8, 8))
    bias, shapes = torch.arange(8), (({1: torch.export.Dim("length", max=16)}, None),)
    inputs, shorter = [(torch.randn(1, length, 8), bias) for length in (16, 3)]
    report = etnpu.report(check(model, inputs, whole=False, dynamic_shapes=shapes, more_inputs=[shorter]))
    assert not report.delegates and any("one static method for each length" in op.detail for op in report.cpu_ops)
