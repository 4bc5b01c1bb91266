"""Forms of ordinary ops on which stock aborts, crashes or is silently wrong."""

import pytest
import torch
import torch.nn.functional as F
from executorch.runtime import Runtime
from hypothesis import assume, given, settings, strategies as st

from etnpu.backends.qualcomm.tests.harness import check, lower
from etnpu.backends.qualcomm.tests.rewriting import BEFORE_LOWERING, BEFORE_QUANTIZING
from etnpu.backends.transforms.tests.rewriting import firings, rewritten
from etnpu.exir.tests.toy import Fn, Net, param

ON_HTP = {
    "select_of_rank_5": lambda x: x.view(2, 1, 5, 1, 7).expand(2, 2, 5, 3, 7).masked_fill(torch.arange(7) > 3, 1.0),
    "padded_3d_average_pool": lambda x: F.avg_pool3d(x.view(1, 1, 2, 5, 7), 2, 1, 1, count_include_pad=False),
}
ANYWHERE = {
    "float64": lambda m, x: (x.tanh().double(), (x * m.weight.double().sum()).float(), (x.double() * m.scale).float()),
    "in_place_selu": lambda m, x: F.selu(x.neg(), inplace=True),
    "computed_conv_weights": lambda m, x: (F.conv1d(x[0], m.weight * x.mean()), F.conv1d(x[0], x[0, :, :, :3])),
    "cross_entropy": lambda m, x: F.cross_entropy(x, x.argmin(1)),
    "softmax_of_rank_0_and_6": lambda m, x: (x.sum().softmax(0), x.view(2, 1, 5, 1, 7, 1).softmax(0)),
    "unfold": lambda m, x: (F.unfold(x, (2, 3), padding=1, stride=(1, 2)), F.unfold(x, 2, stride=2)),
    "channels_last_result": lambda m, x: x.tanh().to(memory_format=torch.channels_last),
    "alpha": lambda m, x: (torch.rsub(x, x.tanh(), alpha=2), x.neg().add_(x.tanh(), alpha=3)),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
@pytest.mark.parametrize("name", ON_HTP)
def test_the_form_is_right_in_one_delegate(installed, name, mode):
    check(Fn(ON_HTP[name]), (torch.randn(1, 2, 5, 7),), mode, whole=True)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", ANYWHERE)
def test_the_form_is_right(installed, name):
    net = Net(ANYWHERE[name], weight=param(2, 5, 3), scale=torch.randn(7, dtype=torch.float64))
    check(net, (torch.randn(1, 2, 5, 7).half().float(),), whole=False)


def test_fp16_pads_stay_on_v68(installed):
    pads = lambda x: (F.pad(x.relu(), (0, 1), value=1.0).tanh(), F.pad(x.tanh(), (0, 2, 1, 1), value=-3.0).tanh())
    check(Fn(pads), (torch.randn(1, 4, 4, 6),), socs="SM8350")


def test_a_cast_from_input_to_output_is_exact(installed):
    check(Fn(lambda x: (x.int(), x.tanh())), (torch.tensor([4.9999, -4.9999, 0.6, -2.5, 3001.5]),), whole=True)


def grouped_transposed_conv(dims, groups, inputs, outputs):
    conv = getattr(torch.nn, f"ConvTranspose{dims}d")(groups * inputs, groups * outputs, 2, 2, groups=groups)
    conv.weight.data *= torch.linspace(0.3, 2, outputs).view(-1, *[1] * dims)
    return conv, torch.randn(1, groups * inputs, *[3] * dims)


@settings(max_examples=10)
@given(st.integers(2, 3), st.integers(2, 4), st.integers(1, 3), st.integers(1, 3))
def test_ungrouped_transposed_convolutions_equal_eager(dims, groups, inputs, outputs):
    conv, x = grouped_transposed_conv(dims, groups, inputs, outputs)
    assert_rewrite_is_equal(conv, x, "ungrouped_transposed_conv", passes=BEFORE_QUANTIZING)


def test_a_size_can_be_returned(installed):
    x, dynamic = torch.randn(4, 3), (({0: torch.export.Dim("rows", max=4)},),)
    edge = lower(Fn(lambda x: (x.tanh(), x.shape[0] * 2)), (x,), dynamic_shapes=dynamic)
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    assert program.load_method("forward").execute([x[:3]])[1] == 6


def assert_rewrite_is_equal(f, x, *rules, passes=BEFORE_LOWERING):
    with firings() as fired:
        module = rewritten(f, (x,), *passes)
    assert fired.issuperset(rules)
    torch.testing.assert_close(module(x), f(x))


@settings(max_examples=25)
@given(st.integers(1, 3), st.booleans(), st.booleans(), st.booleans(), st.data())
def test_rewritten_average_pools_equal_eager(dims, batched, ceil_mode, count_include_pad, data):
    kernel, stride = (data.draw(st.lists(st.integers(1, 4), min_size=dims, max_size=dims)) for _ in range(2))
    padding = [data.draw(st.integers(0, size // 2)) for size in kernel]
    divisor = data.draw(st.lists(st.integers(1, 5), max_size=dims > 1))
    assume(divisor or (any(padding) and (dims == 1 or (dims == 2 and kernel[0] % 2 == 0))))
    x = torch.randn(*[2] * (1 + batched), *(size + data.draw(st.integers(0, 4)) for size in kernel))
    pool = getattr(F, f"avg_pool{dims}d")
    assert_rewrite_is_equal(
        lambda x: pool(x, kernel, stride, padding, ceil_mode, count_include_pad, *divisor),
        x,
        "average_pool3d" if dims == 3 else "average_pool",
    )


@settings(max_examples=15)
@given(st.fixed_dictionaries({"size": st.integers(1, 12)}) | st.fixed_dictionaries({"scale_factor": st.floats(0.5, 3)}))
def test_rewritten_nearest_resizes_equal_eager(options):
    assume(F.interpolate(torch.ones(1, 1, 3, 4), **options).shape[-1] % 4)
    assert_rewrite_is_equal(lambda x: F.interpolate(x, **options), torch.randn(1, 2, 3, 4), "nearest")


@settings(max_examples=8)
@given(st.floats(0.2, 3), st.floats(0.2, 3), st.floats(0.2, 3))
def test_rewritten_elus_equal_eager(alpha, scale, input_scale):
    assert_rewrite_is_equal(
        lambda x: (torch.ops.aten.elu(x, alpha, scale, input_scale), F.celu(x, alpha), F.selu(x)),
        torch.randn(9),
        "scaled_elu",
    )


@settings(max_examples=8)
@given(st.lists(st.integers(1, 3), max_size=3), st.sampled_from([1, 2, torch.inf]), st.sampled_from([0, -1]))
def test_rewritten_norms_and_reductions_of_scalars_equal_eager(shape, order, dim):
    def reductions(x):
        return torch.linalg.vector_norm(x, order, keepdim=True), x.max().mean(dim, True), (x.min() > 0).all(dim)

    assert_rewrite_is_equal(reductions, torch.randn(shape), "reduction_of_scalar", *["vector_norm"] * bool(shape))


def in_8_bits(x, scale):
    ops, encoding = torch.ops.quantized_decomposed, (scale, 0, 0, 255, torch.uint8)
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *encoding), *encoding)


@settings(max_examples=12)
@given(st.lists(st.integers(2, 3), min_size=2, max_size=4), st.data())
def test_moved_sums_equal_eager(shape, data):
    x, dim = torch.rand(shape) + 1, data.draw(st.sampled_from([*range(len(shape) - 1), -2]))
    assert_rewrite_is_equal(
        lambda x: in_8_bits(in_8_bits(x, 1 / 64).cumsum(dim), 1 / 32).view(-1), x, "running_sum_in_8_bits"
    )
