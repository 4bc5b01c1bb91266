"""Indexing, masks and integer ops, on the emulator."""

import pytest
import torch

import etnpu
from etnpu.backends.qualcomm.tests.harness import check
from etnpu.backends.qualcomm.tests.integer_expressions import division, integers, masks
from etnpu.exir.tests.toy import Fn

pytestmark = pytest.mark.usefixtures("installed")


def test_mask_ops():
    check(Fn(masks), (torch.rand(3, 4) > 0.5, torch.rand(3, 4) > 0.5, torch.randn(3, 4).round(decimals=1)), whole=True)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("function", [division, integers])
def test_integer_ops_are_exact_beyond_fp16(function):
    i = torch.cat([torch.randint(-(10**6), 10**6, (2, 4)), torch.tensor([[-2, 0, 1, 2]])])
    check(Fn(function), (i, torch.randint(1, 9, (3, 4)) * torch.tensor([1, -1, 1, -1])), whole=True)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_indexing_with_several_tensors(mode):
    def lookups(x, rows, columns):
        x = x.tanh()
        return x[rows, columns], x[:, rows[:, None], columns], x[rows, :, columns], x[:, rows], x[[0, 1], [2, -1]]

    inputs = torch.randn(4, 4, 4), torch.tensor([2, -1, 0]), torch.tensor([-4, 3, 1])
    check(Fn(lookups), inputs, mode, whole=True, plain=mode == "8a8w")


def test_masks_and_integers_meet_quantized_floats():
    def function(x, mask):
        return x * mask, x * (mask == 0), x + mask.cumsum(-1), (x * mask).sum(-1) / mask.sum(-1)

    check(Fn(function), (torch.randn(2, 4), torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0]])), "8a8w", whole=True)


def test_indices_that_cannot_be_merged_stay_on_the_cpu():
    length = torch.export.Dim("length", max=4)
    inputs = torch.randn(4, 4), torch.randperm(4), torch.randperm(4)
    edge = check(
        Fn(lambda x, r, c: x.tanh()[r, c]), inputs, dynamic_shapes=((None, {0: length}, {0: length}),), whole=False
    )
    assert ("aten.index.Tensor", "shape") in [(op.op, op.cause) for op in etnpu.report(edge).cpu_ops]
