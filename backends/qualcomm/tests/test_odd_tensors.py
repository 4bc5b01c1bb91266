"""Tensors that HTP cannot hold, and ranks and types that it holds badly."""

import functools
import operator

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch import nn

import etnpu
from etnpu.backends.qualcomm._passes.rule_passes import EncodedRules
from etnpu.backends.qualcomm.tests.harness import check, lower
from etnpu.backends.transforms.tests.rewriting import firings, rewritten
from etnpu.exir.tests.toy import Fn, Net, cpu_ops, delegates

pytestmark = pytest.mark.usefixtures("installed")


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_no_empty_tensor_reaches_the_compiler(mode):
    f = lambda x: (x[:, :0].sum() + x, x.repeat(0, 1, 1, 1), x.split([0, 4], 1)[1].tanh(), x[:, :0].tanh())
    check(Fn(f), (torch.randn(1, 4, 3, 3),), mode, whole=False)
    edge = check(Fn(lambda x, none: x + none.sum()), (torch.randn(4), torch.randn(0, 2)), mode, whole=False)
    tensors = (n.meta.get("val") for each in delegates(edge) for n in each.original_module.graph.nodes)
    assert all(tensor.numel() for tensor in tensors if isinstance(tensor, torch.Tensor))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_an_empty_part_does_not_keep_a_join_on_the_cpu(mode):
    check(Fn(lambda x: torch.cat([x[:, :0], x, torch.empty(0), x.tanh()], 1)), (torch.randn(3, 4),), mode)


@pytest.mark.slow
def test_a_tensor_whose_bytes_qnn_cannot_count_stays_on_the_cpu():
    edge = lower(Fn(lambda x: (x[:, None] * x).amax(0)), (torch.randn(2**15),))
    assert "aten.mul.Tensor" in cpu_ops(edge)
    assert any("32 bits" in op.detail for op in etnpu.report(edge).cpu_ops)


def test_an_int64_input_that_is_returned_keeps_its_type():
    check(Fn(lambda i: (i + 1, i)), (torch.randint(9, (2, 2)),), whole=False)


def test_integers_of_rank_5():
    f = lambda i: (i.sum(0) > 0, F.pad(i, [1, 0], value=1))
    check(Fn(f), (torch.randint(-4, 5, (2, 3, 5, 1, 1)),), whole=False)


def test_a_lookup_and_an_indexed_write_of_rank_5():
    def f(m, ids):
        y = m.table(ids)
        y[:, [0]] = 1
        return y

    check(Net(f, table=nn.Embedding(5, 4)), (torch.randint(5, (5, 3, 8, 1)),))


def test_a_select_of_rank_5_that_broadcasts():
    check(Fn(lambda x, y: torch.where(x > 0, y, x)), (torch.randn(2, 1, 5, 1, 7), torch.randn(1, 2, 1, 3, 1)))


def test_a_quantized_expansion_of_rank_5():
    check(Fn(lambda x: x.expand(6, 6, 4, 3, 6) + 1), (torch.randn(6, 6, 4, 1, 6),), "16a8w")


TERMS = st.tuples(st.integers(0, 1), st.sampled_from([1, 0.25, 3]))
STEPS = [
    *(lambda s: s.sum(0), lambda s: s.mean(-1, keepdim=True), lambda s: s.mean(), lambda s: torch.unsqueeze_copy(s, 0)),
    *(lambda s: s + 0.5, lambda s: s / 7, lambda s: s.clamp(min=2), lambda s: s.clamp(1, 5), lambda s: 9 / (s + 1)),
]


@settings(max_examples=12)
@given(st.lists(TERMS, min_size=1, max_size=2), st.lists(st.sampled_from(STEPS), max_size=3), st.booleans())
def test_a_rescaled_norm_has_the_same_value(terms, steps, is_inverse):
    def f(*x):
        total = functools.reduce(operator.add, (x[at] * x[at] * factor for at, factor in terms))
        total = functools.reduce(lambda value, step: step(value), steps, total)
        return total.rsqrt() if is_inverse else total.sqrt()

    inputs = torch.randn(2, 3, 4), torch.randn(2, 3, 4) * 5
    with firings() as fired:
        module = rewritten(Fn(f), inputs, EncodedRules())
    assert "root_of_squares" in fired or steps
    torch.testing.assert_close(module(*inputs), f(*inputs))
