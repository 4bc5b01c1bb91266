"""A lowering with neither QNN nor Arm behaves as it does without etnpu."""

import pytest
import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import etnpu
from etnpu.exir.speed.tests.programs import AllBut
from etnpu.exir.tests.toy import Fn, Net, cpu_ops, delegated_ops


def outcome(model, *partitioners, **options):
    program = torch.export.export(model.eval(), (torch.randn(2, 4),))
    try:
        edge = exir.to_edge_transform_and_lower(program, partitioner=list(partitioners), **options)
    except Exception as error:
        return type(error)
    return cpu_ops(edge), delegated_ops(edge)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("partitioners", [1, 2])
@pytest.mark.parametrize("checked", [True, False])
def test_an_op_without_a_cpu_kernel_after_xnnpack(partitioners, checked):
    model = Net(lambda m, x: torch.copysign(m.linear(x), x), linear=nn.Linear(4, 4))
    config = exir.EdgeCompileConfig(_check_ir_validity=checked)
    lower = lambda: outcome(model, *(XnnpackPartitioner() for _ in range(partitioners)), compile_config=config)
    stock = lower()
    with etnpu.installed():
        assert lower() == stock


def test_a_partitioner_that_leaves_a_kept_op_gets_exirs_own_error(installed):
    class Keeps(AllBut):
        def ops_to_not_decompose(self, ep):
            return [torch.ops.aten.linear.default], None

    assert outcome(Fn(lambda x: nn.functional.linear(x, x).sin()), Keeps(range(16))) is RuntimeError
