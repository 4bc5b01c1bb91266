"""The rule that frees a view from eager's strides."""

import math

import pytest
import torch
from hypothesis import given, strategies as st

from etnpu.backends.transforms.ops import SHARED
from etnpu.backends.transforms.rewrite.driver import apply_rules
from etnpu.backends.transforms.rewrite.rule import RuleSet
from etnpu.exir.tests.toy import Fn

RULE = RuleSet([SHARED.rules["view_that_merges_dims"]])


@st.composite
def groupings(draw, factors):
    cuts = sorted(draw(st.lists(st.integers(0, len(factors)), max_size=3)))
    return [math.prod(factors[start:end]) for start, end in zip([0, *cuts], [*cuts, len(factors)])]


@pytest.mark.slow
@given(st.data())
def test_the_result_holds_for_any_strides(data):
    factors = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    before, after = data.draw(groupings(factors)), data.draw(groupings(data.draw(st.permutations(factors))))
    x = torch.randn(before)
    module = torch.export.export(Fn(lambda x: x.view(after)), (x,)).module()
    apply_rules(module, RULE)
    order = data.draw(st.permutations(range(x.dim())))
    assert torch.equal(module(torch.empty_permuted(before, order).copy_(x)), x.view(after))


def test_a_view_that_is_written_through_stays_one():
    def clear_first(x):
        y = x * 2
        y.view(-1)[0].zero_()
        return y, (x * 3).view(-1)

    module = torch.export.export(Fn(clear_first), (torch.randn(2, 3),)).module()
    apply_rules(module, RULE)
    names = [str(node.target) for node in module.graph.nodes]
    assert [name for name in names if "view" in name or "reshape" in name] == [
        "aten.view.default",
        "aten.reshape.default",
    ]
