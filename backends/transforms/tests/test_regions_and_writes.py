"""Inlining regions and removing in-place writes leave every result, and all state, as eager has them."""

import contextlib
import copy

import torch
from hypothesis import given, settings, strategies as st
from torch.utils._pytree import tree_leaves

from etnpu.backends.transforms.decompose_as_strided import DecomposeAsStrided
from etnpu.backends.transforms.regions import inline_regions
from etnpu.backends.transforms.strided.functionalize import Functionalize
from etnpu.exir.graph.aliases import written_by
from etnpu.exir.tests.toy import Fn, Net

REGIONS = [
    contextlib.nullcontext,
    torch.no_grad,
    lambda: torch.autocast("cpu", torch.bfloat16),
    lambda: torch.autocast("cpu", enabled=False),
]
STEPS = [lambda x, w: x.float() @ w, lambda x, w: x.softmax(-1), lambda x, w: x + w, lambda x, w: x.erf()]
VIEWS = [lambda y: y, lambda y: y.t(), lambda y: y[1:], lambda y: y[:, ::2], lambda y: y[2], lambda y: y.view(2, 8)]
WRITES = [
    lambda v: v.mul_(2),
    lambda v: v.zero_(),
    lambda v: v.pow_(2),
    lambda v: v.copy_(v.flip(0).long()),
    lambda v: v.masked_fill_(v > 0, -1),
    lambda v: v.__setitem__([0], 3),
    lambda v: v.__setitem__(slice(1, None), v[1:].add_(1)),
]


@settings(max_examples=20)
@given(st.lists(st.tuples(*map(st.sampled_from, (REGIONS, REGIONS, STEPS))), min_size=1, max_size=3))
def test_inlined_regions_give_the_same_values_and_types(program):
    def f(x, w):
        for outer, inner, step in program:
            with outer():
                with inner():
                    x = step(x, w)
                x = x * 0.5
        return x

    inputs = torch.randn(4, 4), torch.randn(4, 4)
    module = torch.export.export(Fn(f), inputs).module()
    inline_regions(module)
    assert not any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in module.graph.nodes)
    torch.testing.assert_close(module(*inputs), f(*inputs), rtol=0, atol=0)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.booleans(), *map(st.sampled_from, (VIEWS, WRITES, VIEWS))), min_size=1, max_size=4))
@torch.no_grad()
def test_without_writes_in_place_results_and_state_are_the_same(program):
    def f(m, x):
        y, seen = x + m.state, []
        for is_state, written, write, read in program:
            target = m.state if is_state else y
            earlier = read(target)
            write(written(target))
            seen.append(earlier + 1)
        return y, seen

    model, x = Net(f, state=torch.randn(4, 4)), torch.randn(4, 4)
    module = torch.export.export(copy.deepcopy(model), (x,)).module()
    DecomposeAsStrided()(Functionalize()(module).graph_module)
    assert [node.target for node in module.graph.nodes if written_by(node)] in ([], [torch.ops.aten.copy_.default])
    for _ in range(2):
        torch.testing.assert_close(tree_leaves(module(x)), tree_leaves(model(x)), check_stride=False)


def test_a_write_keeps_a_default_that_its_functional_form_lacks():
    x = torch.zeros(4096)
    module = torch.export.export(Fn(lambda x: x.clone().bernoulli_()), (x,)).module()
    Functionalize()(module)
    assert not any(map(written_by, module.graph.nodes))
    assert 0.45 < module(x).mean() < 0.55
