"""The rewrites of mask and integer ops, run by PyTorch."""

import functools

import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge
from hypothesis import given, settings
from hypothesis import strategies as st

from etnpu.backends.qualcomm._passes.decompose_missing_ops import DecomposeMissingOps
from etnpu.backends.qualcomm._passes.integer_division import lower_integer_division
from etnpu.backends.qualcomm._passes.integer_forms import lower_integer_forms
from etnpu.backends.qualcomm._passes.promote_operands import PromoteOperands
from etnpu.backends.qualcomm.tests.integer_expressions import division, integers, masks
from etnpu.backends.transforms.rewrite.rules import base_name, dtype_of
from etnpu.exir.tests.toy import Fn

INT32 = st.integers(-(2**31) + 1, 2**31 - 1) | st.integers(-9, 9)
DIVISORS = st.integers(-1000, 1000).filter(bool)


def tensors(elements, dtype):
    return st.lists(elements, min_size=6, max_size=6).map(lambda each: torch.tensor(each, dtype=dtype).view(2, 3))


@functools.cache
def rewritten(function, *dtypes):
    inputs = tuple(torch.ones(2, 3, dtype=dtype) for dtype in dtypes)
    module = torch.export.export(Fn(function), inputs).module(check_guards=False)
    DecomposeMissingOps()(module)
    PromoteOperands()(module)
    module.recompile()
    program = torch.export.export(module, inputs)
    edge = to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False)).exported_program()
    lower_integer_division(edge.graph_module)
    lower_integer_forms(edge.graph_module)
    edge.graph_module.recompile()
    constants = [edge.constants[name] for name in edge.graph_signature.lifted_tensor_constants]
    buffers = [{**edge.constants, **edge.state_dict}[name] for name in edge.graph_signature.buffers]
    return edge.graph, functools.partial(edge.graph_module, *buffers, *constants)


def assert_exact(function, *inputs):
    _, run = rewritten(function, *(x.dtype for x in inputs))
    torch.testing.assert_close(list(run(*inputs)), function(*inputs), rtol=0, atol=0)


@settings(max_examples=40)
@given(*[tensors(st.booleans(), torch.bool)] * 2, tensors(st.floats(-9, 9, width=16), torch.float32))
def test_mask_ops_keep_their_results(a, b, x):
    assert_exact(masks, a, b, x)


@pytest.mark.parametrize("function", [division, integers])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@settings(max_examples=40)
@given(data=st.data())
def test_integer_ops_keep_their_results(function, dtype, data):
    assert_exact(function, data.draw(tensors(INT32, dtype)), data.draw(tensors(DIVISORS, dtype)))


def test_division_never_goes_through_floats():
    graph, _ = rewritten(division, torch.int64, torch.int64)
    assert {base_name(node) for node in graph.nodes}.isdisjoint({"div", "remainder", "fmod"})
    assert not any(dtype_of(node).is_floating_point for node in graph.nodes if node.op == "call_function")


def test_no_bitwise_op_on_integers_is_left():
    graph, _ = rewritten(integers, torch.int64, torch.int64)
    assert [node for node in graph.nodes if "bitwise" in base_name(node) or "shift" in base_name(node)] == []


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
def test_promotion_keeps_eagers_types(dtype):
    def function(t, x):
        return [t * 5, t * 0.5, t + x, x - t.long(), t / 2, t > 0.5, t < x, torch.where(x > 0, t, x), t.maximum(x)]

    inputs = torch.randint(0, 2, (8,)).to(dtype), torch.randn(8)
    module = PromoteOperands()(torch.export.export(Fn(function), inputs).module(check_guards=False)).graph_module
    assert not PromoteOperands()(module).modified
    torch.testing.assert_close(module(*inputs), function(*inputs), rtol=0, atol=0)
