import pytest
import torch
from torch import nn

import etnpu
from etnpu.backends.qualcomm.memory_order import make_boundaries_contiguous
from etnpu.backends.qualcomm.tests import harness as htp
from etnpu.exir.tests.toy import Fn, Net, assert_matches, cpu_ops

pytestmark = pytest.mark.usefixtures("installed")


def block(self, x):
    y = self.conv(x)
    return y.relu() * 2 - y, y.flatten(2).sum(2)


def last(value):
    return value.to(memory_format=torch.channels_last)


def same(value):
    return value


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("weights", "inputs", "mode", "options"),
    [
        (same, last, "fp16", {"plain": True}),
        (last, same, "8a8w", {}),
        (last, last, "fp16", {"skip_node_op_set": {"aten.relu.default"}}),
    ],
)
@torch.no_grad()
def test_channels_last_tensors_give_eagers_answer(weights, inputs, mode, options):
    model, x = weights(Net(block, conv=nn.Conv2d(3, 4, 3))), (inputs(torch.randn(2, 3, 5, 6)),)
    edge = htp.lower(model, x, mode, **options)
    make_boundaries_contiguous(edge.exported_program())
    once = cpu_ops(edge)
    make_boundaries_contiguous(edge.exported_program())
    assert cpu_ops(edge) == once
    assert {op.cause for op in etnpu.report(edge).cpu_ops} <= {"boundary", "skipped"}
    assert_matches(htp.run(edge, x)[0], model(*x), htp.TOLERANCE[mode])


@pytest.mark.one_in(3)
@pytest.mark.parametrize("order", [(1, 0), (2, 0, 1), (0, 2, 3, 4, 1)])
def test_other_orders_give_eagers_answer(order):
    model, x = Fn(lambda x: (x * 2, x.sum(0))), torch.empty_permuted((2, 3, 4, 5, 2)[: len(order)], order).normal_()
    edge = htp.lower(model, (x,))
    make_boundaries_contiguous(edge.exported_program())
    assert_matches(htp.run(edge, (x,))[0], model(x), htp.TOLERANCE["fp16"])


def test_a_tensor_that_is_in_both_orders_is_not_copied():
    edge = htp.lower(nn.Tanh(), (last(torch.randn(2, 3, 1, 1)),))
    make_boundaries_contiguous(edge.exported_program())
    assert cpu_ops(edge) == []
