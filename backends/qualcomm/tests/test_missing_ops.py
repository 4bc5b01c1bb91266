"""Ops that QNN lacks, cannot quantize or gets wrong, for any values and sizes."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st

from etnpu.backends.qualcomm.tests.harness import check
from etnpu.backends.qualcomm.tests.rewriting import BEFORE_LOWERING
from etnpu.backends.transforms.tests.rewriting import assert_same, op_names, rewritten
from etnpu.exir.passes.repair import NoKernelError
from etnpu.exir.tests.toy import Fn


def pointwise(x, y):
    activations = [x.erf(), F.selu(x), F.celu(x, 0.5), F.softplus(x, 2), F.mish(x), F.logsigmoid(x), y.exp2()]
    in_place = [(x + 1).div_(2), F.selu(x + y, inplace=True)]
    products = [x.addcmul(y, y, value=2), x.addcdiv(y, y.abs() + 1), x.lerp(y, 0.3), torch.outer(x[0], y[1])]
    batched = torch.baddbmm(x[None, :, :3], x[None], y.T[None], beta=2, alpha=0.5)
    return [*activations, *in_place, *products, batched, x.clamp(y, y + 1), x.tril(1)]


def reductions(x, y):
    spreads = [x.std(-1), x.var(), *torch.var_mean(x, 0, keepdim=True), *torch.std_mean(x, 1, unbiased=False)]
    return [*spreads, x.max(), x.min(), x.abs().sum(), y.abs().mean(), x.logsumexp(-1)]


@pytest.mark.parametrize("function", [pointwise, reductions])
def test_rewrites_hold_for_any_values(function):
    module = rewritten(function, (torch.randn(3, 4), torch.randn(3, 4)), *BEFORE_LOWERING)
    assert {"erf", "selu", "selu_", "div_", "softplus", "std", "max", "logsumexp"}.isdisjoint(op_names(module))

    @settings(max_examples=30)
    @given(st.floats(0.01, 30), st.floats(-3, 3))
    def holds(scale, offset):
        assert_same(function, module, (torch.randn(3, 4) * scale + offset, torch.randn(3, 4)), rtol=1e-4, atol=1e-4)

    holds()


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def resizings(draw):
    mode = draw(st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic", "area"]))
    factors = st.tuples(*[st.sampled_from([0.5, 0.7, 1.3, 2.0, 2.5])] * 2)
    options = draw(st.fixed_dictionaries({"size": pairs(1, 13)}) | st.fixed_dictionaries({"scale_factor": factors}))
    if mode.startswith("bi"):
        options.update(align_corners=draw(st.booleans()), antialias=draw(st.booleans()))
    return lambda x: F.interpolate(x, mode=mode, **options)


@st.composite
def windows(draw):
    kernel, stride, dilation = draw(pairs(2, 3)), draw(pairs(1, 3)), draw(pairs(1, 2))
    padding, window = draw(pairs(0, 1)), {"kernel_size": kernel, "stride": stride}
    counts_padding = draw(st.booleans())
    unfolded = lambda x: F.unfold(x, **window, dilation=dilation, padding=padding).sin()
    folded = lambda x: F.fold(unfolded(x), x.shape[2:], **window, dilation=dilation, padding=padding)
    pooled = lambda x: F.avg_pool2d(x, **window, padding=padding, ceil_mode=True, count_include_pad=counts_padding)
    pooled_rows = lambda x: F.max_pool1d(x[0], kernel[0], stride[0], padding[0], dilation[0], ceil_mode=True)
    return draw(st.sampled_from([folded, pooled, pooled_rows]))


@st.composite
def copies(draw):
    amounts, repeats, dim = [*draw(pairs(-2, 3)), *draw(pairs(-2, 3))], *draw(pairs(1, 3))
    cropped = lambda x: F.pad(x, amounts, value=2.0).add_(1)
    wrapped = lambda x: F.pad(x, [abs(n) for n in amounts], "circular")
    return draw(st.sampled_from([cropped, wrapped, lambda x: x.repeat_interleave(repeats, -dim)]))


@settings(max_examples=40)
@given(resizings() | windows() | copies(), pairs(5, 9))
def test_spatial_rewrites_hold_for_any_sizes(function, size):
    inputs = (torch.randn(1, 2, *size),)
    assert_same(function, rewritten(function, inputs, *BEFORE_LOWERING), inputs, rtol=0, atol=1e-5)


def test_a_view_that_relied_on_the_old_strides_still_works():
    function = lambda x: F.interpolate(x.permute(0, 3, 1, 2), size=(5, 5)).permute(0, 2, 3, 1).view(-1)
    inputs = (torch.randn(1, 3, 3, 4),)
    assert_same(function, rewritten(function, inputs, *BEFORE_LOWERING), inputs)


def test_a_write_that_something_else_sees_is_kept():
    def function(x):
        y = x + 1
        y[0].div_(2)
        return y, x.sigmoid_()

    inputs = (torch.randn(2, 3),)
    assert_same(function, rewritten(function, inputs, *BEFORE_LOWERING), inputs)


def test_what_htp_computes_itself_is_left():
    def function(x):
        resized = F.interpolate(x, scale_factor=2), F.interpolate(x, size=(5, 5), mode="bilinear")
        return *resized, F.elu(x), F.adaptive_avg_pool2d(x, 2), F.avg_pool2d(x, 2, ceil_mode=True), x.bfloat16().erf()

    assert not BEFORE_LOWERING[-1](torch.export.export(Fn(function), (torch.randn(1, 2, 4, 4),)).module()).modified


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "16a8w"])
def test_positions_from_a_sort(installed, mode):
    def route(x):
        values, experts = x.topk(2)
        return values, experts, experts + 1, F.one_hot(experts, 6), x.argsort(-1, descending=True)

    check(Fn(route), (torch.randperm(18).view(3, 6) / 4,), mode, whole=True)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: torch.special.entr(x), (3, 4)),  # It selects an infinity away.
        (lambda x: torch.special.i0e(x), (3, 4)),  # HTP lacks a piece.
        (lambda x: x.diff(n=120), (1, 2**20)),  # It costs far more than a round trip.
    ],
)
def test_a_decomposition_that_is_unsound_incomplete_or_costly_is_not_kept(function, shape):
    inputs = (torch.rand(shape),)
    assert op_names(rewritten(function, inputs, *BEFORE_LOWERING)) == op_names(rewritten(function, inputs))


def test_integer_pools_run_on_the_cpu(installed):
    pools = Fn(lambda i: (F.avg_pool2d(i, 3, 1, 1), F.avg_pool3d(i, 2) + 1))
    check(pools, (torch.randint(-9, 10, (2, 3, 4, 4)),), whole=False)


def test_the_index_of_a_kth_integer_is_refused(installed):
    with pytest.raises(NoKernelError, match=r"sort\(stable=True\)"):
        check(Fn(lambda i: i.kthvalue(2)), (torch.randint(3, (4, 5)),))


def test_the_index_of_a_mode_is_eagers_or_refused(installed):
    check(Fn(torch.mode), (torch.randint(3, (8, 16)),))
    with pytest.raises(NoKernelError, match=r"argmax"):
        check(Fn(torch.mode), (torch.randint(3, (8, 17)),))


def test_a_selection_that_cannot_run_is_refused_before_calibration(installed):
    with pytest.raises(NoKernelError, match="Expand the tensor"):
        check(Fn(torch.masked_select), (torch.randn(4), torch.ones(3, 4, dtype=torch.bool)), "8a8w")
