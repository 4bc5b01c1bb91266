"""Generated programs that failed for a reason which no one rule states, cut down."""

import pytest
import torch

from conformance.judge import RIGHT, Case, judge
from conformance.modes import MODES
from conformance.targets import TARGETS
from etnpu.exir.tests.toy import Net

pytestmark = pytest.mark.usefixtures("installed")


def state_gets_another_buffer(m, x):
    y = m.state * x
    m.state.copy_(m.table)
    return y


def old_state_is_returned(m, x):
    old = m.state.clone()
    m.state.add_(x)
    return old, old.view(-1)


def constant_is_unbound(m, x):
    return (m.table.abs() + 1).log().unbind(0)[0], x.tanh()


@pytest.mark.parametrize(
    ("f", "mode"),
    [(state_gets_another_buffer, "fp16"), (old_state_is_returned, "fp16"), (constant_is_unbound, "fp16")],
)
@torch.no_grad()
def test_it_is_right_over_three_calls(f, mode):
    case = Case(Net(f, state=torch.randn(2, 3), table=torch.randn(2, 3)), [(torch.randn(2, 3),) for _ in range(3)])
    outcome, detail = judge(case, TARGETS["SM8650"], MODES[mode])
    assert outcome in RIGHT, detail
