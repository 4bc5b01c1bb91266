"""The scatter rewrites against eager, without HTP."""

import math

import pytest
import torch
from hypothesis import given, settings, strategies as st

from etnpu.backends.qualcomm._passes.ops import scatter_reduction
from etnpu.backends.qualcomm.builders.scatter_form import CANONICAL, MAX_RANK, Scatter, flat_addressing
from etnpu.backends.qualcomm.quantizer.covering_observer import CoveringObserver
from etnpu.backends.qualcomm.quantizer.running_extremes import running_extremes
from etnpu.backends.qualcomm.tests.rewriting import BEFORE_LOWERING
from etnpu.backends.transforms.tests.rewriting import assert_same, calls, op_names, rewritten
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.provenance import origins
from etnpu.exir.graph.reasons import Cause, cpu_reason, is_pinned
from etnpu.exir.tests.toy import Fn

REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


@st.composite
def operands(draw, dtypes=(torch.float32,), max_rank=6, repeats=True):
    """Data, a dim, an index that may be empty or smaller than the data, and a source that may be larger."""
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=max_rank))
    dim = draw(st.integers(-len(shape), len(shape) - 1))
    index_shape = [draw(st.sampled_from([size, size, 1])) for size in shape]
    index_shape[dim] = draw(st.sampled_from([2, 5, 1, 3, 0]) if repeats else st.integers(1, shape[dim]))
    source_shape = [size + draw(st.sampled_from([0, 0, 1])) for size in index_shape]
    dtype = draw(st.sampled_from(dtypes))
    torch.manual_seed(draw(st.integers(0, 99)))
    if repeats:
        index = torch.randint(shape[dim], index_shape)
    else:
        index = torch.rand(shape).argsort(dim)[tuple(map(slice, index_shape))].contiguous()
    data, source = (torch.randint(-3, 4, size).to(dtype) for size in (shape, source_shape))
    return data, dim, index, source


def check_rewrites(f, *inputs):
    module = rewritten(f, inputs, *BEFORE_LOWERING)
    assert_same(f, module, inputs, rtol=1e-5, atol=1e-5)
    for node in calls(module):
        if "scatter" in str(node.target) and not is_pinned(node):
            scatter = Scatter.of(Op(node))
            assert node.target in CANONICAL and scatter.include_self and not scatter.is_empty()
            assert scatter.reduce in (None, "sum", "prod", "amax") and scatter.dtype != torch.bool
            assert (
                1 <= node.meta["val"].dim() <= (1 if scatter.reduce and scatter.dtype.is_floating_point else MAX_RANK)
            )
            assert scatter.source_fits_index() or not scatter.has_tensor_source()
    return module


@pytest.mark.one_in(3)
@pytest.mark.parametrize("reduce", REDUCTIONS)
@settings(max_examples=14)
@given(operands((torch.float32, torch.int32)), st.booleans())
def test_reductions(reduce, drawn, include_self):
    data, dim, index, source = drawn
    check_rewrites(lambda x, i, s: x.scatter_reduce(dim, i, s, reduce, include_self=include_self), data, index, source)


@settings(max_examples=20)
@given(operands((torch.float32, torch.int64, torch.bool), repeats=False), st.booleans())
def test_overwrites(drawn, is_scalar):
    data, dim, index, source = drawn
    check_rewrites(lambda x, i, s: x.scatter(dim, i, 2 if is_scalar else s), data, index, source)


@settings(max_examples=10)
@given(operands(), st.sampled_from(["add", "multiply"]), st.booleans())
def test_legacy_overloads(drawn, reduce, is_scalar):
    data, dim, index, source = drawn
    check_rewrites(
        lambda x, i, s: x.clone().scatter_(dim, i, 1.5 if is_scalar else s, reduce=reduce), data, index, source
    )


@pytest.mark.parametrize("reduce", ["sum", "prod", "amax", "amin"])
def test_bool_reductions(reduce):
    x, i, s = torch.rand(3, 4) > 0.5, torch.randint(3, (3, 5)), torch.rand(3, 5) > 0.5
    check_rewrites(lambda x, i, s: x.scatter_reduce(1, i, s, reduce, include_self=False), x, i, s)


def test_tensors_of_rank_0():
    check_rewrites(lambda x, i, s: x.scatter_add(0, i, s), torch.tensor(2.0), torch.tensor(0), torch.tensor(3.0))


def through_a_view(x, i, s):
    y = x * 2
    y[1:].scatter_add_(1, i, s)
    return y


def seen_by_an_earlier_view(x, i, s):
    y = x[:2] * 2
    row = y[0]
    y.scatter_add_(1, i, s)
    return row + 1


def written_again(x, i, s):
    y = x[:2] * 2
    row = y[1]
    y.scatter_add_(1, i, s).mul_(3)
    return row, y


def result_ignored(x, i, s):
    y = x[:2] * 2
    before = y + 1
    y.scatter_reduce_(1, i, s, "amax")
    return before, y.t()


def input_written(x, i, s):
    return x.scatter_add_(1, i, s) + 1


def through_ops_that_hide_their_view(x, i, s):
    y = x[:2] * 2
    torch.nn.functional.dropout(y, training=False).type_as(x).scatter_add_(1, i, s)
    return y + 1


@pytest.mark.parametrize(
    "f",
    [
        through_ops_that_hide_their_view,
        through_a_view,
        seen_by_an_earlier_view,
        written_again,
        result_ignored,
        input_written,
    ],
)
def test_in_place_forms_keep_their_writes(f):
    check_rewrites(f, torch.randn(3, 4), torch.randint(4, (2, 5)), torch.randn(2, 5))


def test_a_long_sum_is_split_so_that_fp16_keeps_counting():
    inputs = torch.zeros(2, 3), torch.zeros(2, 3000, dtype=torch.long), torch.ones(2, 3000)
    module = check_rewrites(lambda x, i, s: x.scatter_add(1, i, s), *inputs)
    assert "sum" in op_names(module)


@pytest.mark.parametrize(("limit", "fits"), [(72, True), (71, False)])
def test_the_dense_form_stops_at_its_limit(monkeypatch, limit, fits):
    monkeypatch.setattr(scatter_reduction, "DENSE_LIMIT", limit)
    inputs = torch.randn(2, 8), torch.randint(8, (2, 6)), torch.randn(2, 6)
    module = check_rewrites(lambda x, i, s: x.scatter_reduce(1, i, s, "amin"), *inputs)
    reasons = [cpu_reason(node) for node in calls(module) if is_pinned(node)]
    assert [reason.cause for reason in reasons] == ([] if fits else [Cause.SIZE_LIMIT])
    assert fits or "72 comparisons, over the limit of 71" in reasons[0].detail


def test_every_new_node_names_the_original_op():
    inputs = torch.randn(2, 8), torch.randint(8, (2, 6)), torch.randn(3, 6)
    module = check_rewrites(lambda x, i, s: x.scatter_reduce(1, i, s, "mean", include_self=False), *inputs)
    assert all("aten.scatter_reduce.two" in origins(node) for node in calls(module))


def test_dynamic_sizes_are_not_frozen():
    f = lambda x, i, s: x.scatter_reduce(0, i, s, "mean", include_self=False)
    sample = lambda n: (torch.randn(4, 2), torch.randint(4, (n, 2)), torch.randn(n, 2))
    rows = {0: torch.export.Dim("n", max=9)}
    assert_same(f, rewritten(Fn(f), sample(5), *BEFORE_LOWERING, dynamic_shapes=((None, rows, rows),)), sample(7))


@given(operands())
def test_flat_addressing_names_the_same_elements(drawn):
    data, dim, index, _ = drawn
    data = torch.arange(data.numel()).view(data.shape)
    stride, offsets = flat_addressing(data.shape, dim % data.dim(), index.shape)
    assert torch.equal(index * stride + offsets, data.gather(dim, index))


@given(operands(max_rank=3), st.sampled_from(["sum", "prod"]))
def test_running_extremes_bound_every_partial_result(drawn, reduce):
    data, dim, index, source = drawn
    touched = []
    for count in range(1, index.shape[dim] + 1):
        prefix = index.narrow(dim, 0, count)
        touched.append(data.scatter_reduce(dim, prefix, source, reduce).gather(dim, prefix.narrow(dim, -1, 1)))
    wanted = torch.stack(torch.stack(touched).aminmax()) if touched else torch.zeros(2)
    torch.testing.assert_close(running_extremes(data, dim % data.dim(), index, source, reduce), wanted)


@given(st.lists(st.lists(st.floats(-100, 100, width=32) | st.just(-math.inf), min_size=1), min_size=1), st.booleans())
def test_the_observer_covers_every_finite_value(batches, exact_integers):
    observer = CoveringObserver(exact_integers=exact_integers)
    for batch in batches:
        observer(torch.tensor(batch))
    scale, zero_point = map(float, observer.calculate_qparams())
    assert math.isfinite(scale) and (math.log2(scale).is_integer() or not exact_integers)
    values = [value for batch in batches for value in batch]
    finite = [value for value in values if value != -math.inf]
    assert all(-1 <= value / scale + zero_point <= 256 for value in finite)
    if finite and len(finite) < len(values):
        assert -zero_point * scale < min(finite) - 4, "a softmax must ignore the lowest code"
