"""A remembered call on fake tensors gives what torch would, views included."""

import itertools

import pytest
import torch
from executorch.exir import pass_manager
from executorch.exir.passes import convert_constant_dim_order_pass
from hypothesis import given, strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from etnpu._compat.executorch_1_6 import speed
from etnpu._compat.seam import applied
from etnpu.exir.speed.fake_values import Layout
from etnpu.exir.tests.toy import Fn

STEPS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[..., 1:] if x.shape[-1] > 1 else x,
    lambda x: x.unsqueeze(1),
    lambda x: x.split(2)[-1],
    lambda x: x.contiguous(),
    lambda x: x.reshape(x.shape[-1], -1),
    lambda x: x.expand(2, *x.shape),
    lambda x: x.clone().add_(1),
    lambda x: x.clone().unsqueeze_(0),
    lambda x: x.max(0, keepdim=True).indices,
    lambda x: x.double(),
    lambda x: x.detach(),
    lambda x: x + 1,
    lambda x: x + 1.0,
]


def facts(steps, shape, requires_grad):
    """Each value's layout, and the first value that has its storage."""
    first = FakeTensorMode().from_tensor(torch.zeros(shape, requires_grad=requires_grad))
    values = list(itertools.accumulate(steps, lambda x, step: STEPS[step](x), initial=first))
    storages = [value.untyped_storage()._cdata for value in values]
    assert all(value.fake_mode is first.fake_mode for value in values)
    return list(map(Layout.of, values)), list(map(storages.index, storages))


@given(
    st.lists(st.integers(0, len(STEPS) - 1), max_size=8),
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.booleans(),
)
def test_layouts_and_aliases_are_torchs(steps, shape, requires_grad):
    wanted = facts(steps, shape, requires_grad)
    with applied(speed.remembered_fakes()):
        assert [facts(steps, shape, requires_grad) for _ in range(2)] == [wanted] * 2


def test_a_constant_keeps_its_value():
    with applied(speed.remembered_fakes()), FakeTensorMode():
        assert [(torch.tensor(value) * 2).item() for value in (1.0, 2.0)] == [2, 4]


def test_a_call_that_raises_does_so_again():
    with applied(speed.remembered_fakes()), FakeTensorMode():
        for _ in range(2):
            with pytest.raises(RuntimeError):
                torch.zeros(2) + torch.zeros(3)


@pytest.mark.parametrize("sizes", [None, {"inputs": ({0: torch.export.Dim("n", max=9)},)}], ids=["static", "dynamic"])
def test_quick_lookups_answer_as_stock(sizes):
    program = torch.export.export(Fn(torch.relu), (torch.randn(3, 2),), dynamic_shapes=sizes)

    def answers():
        orders = [convert_constant_dim_order_pass.dim_order_from_stride(each, (2, 2)) for each in ((2, 1), (1, 2))]
        return orders, pass_manager._get_updated_range_constraints(program.graph_module, program.range_constraints)

    with applied(speed.quick_lookups()):
        ours = answers()
    assert ours == answers() and bool(ours[1]) == bool(sizes)
