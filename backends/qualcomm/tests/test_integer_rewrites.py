"""The rewrites of mask and integer ops, run by PyTorch."""

import functools

import pytest
import torch
from hypothesis import given, settings, strategies as st

from etnpu.backends.qualcomm.tests.integer_expressions import division, integers, masks
from etnpu.backends.qualcomm.tests.rewriting import BEFORE_LOWERING, after_edge_rules
from etnpu.backends.transforms.tests import rewriting
from etnpu.backends.transforms.tests.rewriting import firings
from etnpu.exir.graph.op import Op, dtype_of

INT32 = st.integers(-(2**31) + 1, 2**31 - 1) | st.integers(-9, 9)
DIVISORS = st.integers(-1000, 1000).filter(bool)


def tensors(elements, dtype):
    return st.lists(elements, min_size=6, max_size=6).map(lambda each: torch.tensor(each, dtype=dtype).view(2, 3))


@functools.cache
def rewritten(function, *dtypes):
    inputs = tuple(torch.ones(2, 3, dtype=dtype) for dtype in dtypes)
    module = after_edge_rules(rewriting.rewritten(function, inputs, *BEFORE_LOWERING), inputs)
    return module.graph, module


def assert_exact(function, *inputs):
    _, run = rewritten(function, *(x.dtype for x in inputs))
    torch.testing.assert_close(list(run(*inputs)), function(*inputs), rtol=0, atol=0)


@settings(max_examples=40)
@given(*[tensors(st.booleans(), torch.bool)] * 2, tensors(st.floats(-9, 9, width=16), torch.float32))
def test_mask_ops_keep_their_results(a, b, x):
    assert_exact(masks, a, b, x)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("function", [division, integers])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@settings(max_examples=40)
@given(data=st.data())
def test_integer_ops_keep_their_results(function, dtype, data):
    assert_exact(function, data.draw(tensors(INT32, dtype)), data.draw(tensors(DIVISORS, dtype)))


def test_division_never_goes_through_floats():
    graph, _ = rewritten(division, torch.int64, torch.int64)
    assert {Op(node).name for node in graph.nodes}.isdisjoint({"div", "remainder", "fmod"})
    assert not any(dtype_of(node).is_floating_point for node in graph.nodes if node.op == "call_function")


def test_no_bitwise_op_on_integers_is_left():
    graph, _ = rewritten(integers, torch.int64, torch.int64)
    assert [node for node in graph.nodes if "bitwise" in Op(node).name or "shift" in Op(node).name] == []


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
def test_promotion_keeps_eagers_types(dtype):
    def function(t, x):
        return [t * 5, t * 0.5, t + x, x - t.long(), t / 2, t > 0.5, t < x, torch.where(x > 0, t, x), t.maximum(x)]

    inputs = torch.randint(0, 2, (8,)).to(dtype), torch.randn(8)
    with firings() as fired:
        module = rewriting.rewritten(function, inputs, *BEFORE_LOWERING)
    assert "mixed_kinds" in fired
    torch.testing.assert_close(module(*inputs), function(*inputs), rtol=0, atol=0)
