"""Each fusion on its true pattern and on near misses: first as a rewrite against eager, then on the HTP emulator."""

import pytest
import torch
import torch.nn.functional as F
from executorch import exir
from executorch.backends.qualcomm.builders.custom_ops import _hadamard_matrix
from hypothesis import assume, example, given, settings, strategies as st
from torch import nn

from etnpu.backends.qualcomm._passes.fuse_consecutive_cast import keeps_values
from etnpu.backends.qualcomm._passes.fusion_checks import RecomposeHadamard
from etnpu.backends.qualcomm._passes.recompose_pixel_unshuffle import RecomposePixelUnshuffle
from etnpu.backends.qualcomm._passes.recompose_rms_norm import RecomposeRmsNorm
from etnpu.backends.qualcomm._passes.rule_passes import EncodedRules
from etnpu.backends.qualcomm.tests.harness import check, specs
from etnpu.backends.transforms.tests.rewriting import assert_same, op_names, rewritten
from etnpu.exir.tests.toy import Fn, Net, delegated_ops, param

UNSHUFFLE = [0, 1, 3, 5, 2, 4]


def scale(x, power=2, dim=-1, keepdim=True):
    return torch.rsqrt(x.pow(power).mean(dim, keepdim=keepdim) + 1e-2)


def written_in_between(m, x, y):
    z = x + 0
    factor = scale(z)
    return m.gain * (z.add_(1) * factor)


def gain_written(m, x, y):
    m.state.add_(1)
    return m.state * (x * scale(x))


RMS_NORMS = {
    "plain": lambda m, x, y: m.gain * (x * scale(x)),
    "commuted": lambda m, x, y: (torch.rsqrt(1e-2 + (x * x).mean(1, keepdim=True)) * x) * m.gain,
    "upcast": lambda m, x, y: m.gain * (x.double() * scale(x.double())).type_as(x),
    "factor_used_again": lambda m, x, y: (m.gain * (x * (factor := scale(x))), factor),
}
NEAR_MISSES = {
    "fourth_power": lambda m, x, y: m.gain * (x * scale(x, 4)),
    "other_tensor_scaled": lambda m, x, y: m.gain * (y * scale(x)),
    "gate": lambda m, x, y: m.gain * (x * scale(x) * y.sigmoid()),
    "other_dim": lambda m, x, y: m.gain * (x * scale(x, dim=0)),
    "both_dims": lambda m, x, y: m.gain * (x * scale(x, dim=(0, 1))),
    "dim_not_kept": lambda m, x, y: m.gain * (x * scale(x, keepdim=False)),
    "product_of_two_tensors": lambda m, x, y: m.gain * (x * torch.rsqrt((x * y).mean(-1, keepdim=True) + 9)),
    "scaled_epsilon": lambda m, x, y: m.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).add(0.5, alpha=3))),
    "epsilon_is_an_input": lambda m, x, y: m.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + y[0, 0].abs())),
    "gain_for_each_row": lambda m, x, y: m.rows * (x * scale(x)),
    "gain_is_an_input": lambda m, x, y: y[0] * (x * scale(x)),
    "rounded_on_the_way": lambda m, x, y: m.gain * (x * scale(x)).int().float(),
    "written_in_between": written_in_between,
    "gain_written": gain_written,
}


@pytest.mark.parametrize("name", [*RMS_NORMS, *NEAR_MISSES])
def test_rms_norm_is_fused_only_where_it_is_one(name):
    net = Net({**RMS_NORMS, **NEAR_MISSES}[name], gain=param(4), rows=param(4, 1), state=torch.ones(4))
    inputs = torch.randn(4, 4), torch.randn(4, 4)
    module = rewritten(net, inputs, RecomposeRmsNorm())
    assert ("rms_norm" in op_names(module)) == (name in RMS_NORMS)
    assert_same(net, module, inputs, rtol=1e-5, atol=1e-5)


@settings(max_examples=20)
@given(
    st.sampled_from([(1, 2, 2, 2, 2, 2), (2, 1, 2, 2, 2, 2), (1, 2, 1, 4, 2, 2), (1, 2, 4, 1, 2, 2)]),
    st.just(UNSHUFFLE) | st.permutations(range(6)),
    st.sampled_from([(1, 8, 2, 2), (1, 2, 4, 4), (1, 8, 4)]),
)
@example((1, 2, 2, 2, 2, 2), UNSHUFFLE, (1, 8, 2, 2))
@example((1, 2, 2, 2, 2, 2), [0, 3, 5, 1, 2, 4], (1, 8, 2, 2))
def test_pixel_unshuffle_is_fused_only_where_it_is_one(split, order, merged):
    f = lambda x: x.view(split).permute(order).reshape(merged)
    inputs = (torch.arange(32.0).view(1, 2, 4, 4),)
    module = rewritten(f, inputs, RecomposePixelUnshuffle())
    assert_same(f, module, inputs)
    is_true = (split, order, merged) == ((1, 2, 2, 2, 2, 2), UNSHUFFLE, (1, 8, 2, 2))
    assert ("pixel_unshuffle" in op_names(module)) == is_true


DTYPES = st.sampled_from([torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.float32])


@given(DTYPES, DTYPES)
def test_a_cast_is_skipped_only_if_it_keeps_values(source, target):
    values = torch.tensor([-70_001, -100, -1.5, 0, 0.1, 1, 200, 70_001]).to(source)
    assert keeps_values(source, target) == torch.equal(values.to(target).double(), values.double())


@pytest.mark.parametrize(
    ("size", "noise", "is_fused"), [(0.5, 0, True), (1e-5, 0, True), (1e-5, 1e-5, False), (1e-3, 2e-5, False)]
)
def test_hadamard_needs_a_hadamard_matrix(installed, size, noise, is_fused):
    specs()  # The pass does nothing until the SDK is found.
    weight = _hadamard_matrix(4, "cpu", torch.float32) * size + noise * torch.rand(4, 4)
    net, inputs = Net(lambda m, x: F.linear(x, m.weight), weight=weight), (torch.randn(2, 4),)
    module = rewritten(net, inputs, RecomposeHadamard())
    assert ("hadamard_transform" in op_names(module)) == is_fused
    assert_same(net, module, inputs, rtol=1e-4, atol=1e-9)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "16a8w"])
def test_true_patterns_and_near_misses_on_htp(installed, mode):
    def f(m, x, y, image):
        norms = [RMS_NORMS["plain"](m, x, y), NEAR_MISSES["fourth_power"](m, x, y), NEAR_MISSES["gate"](m, x, y)]
        blocks = [image.tanh().view(1, 2, 2, 2, 2, 2).permute(order) for order in (UNSHUFFLE, [0, 3, 5, 1, 2, 4])]
        return *norms, *(block.reshape(1, 8, 2, 2) for block in blocks)

    inputs = torch.randn(4, 8), torch.randn(4, 8), torch.randn(1, 2, 4, 4)
    ops = delegated_ops(check(Net(f, gain=param(8)), inputs, mode, whole=True, tolerance=0.01))
    assert (ops.count("aten.rms_norm.default"), ops.count("aten.pixel_unshuffle.default")) == (1, 1)


def test_chains_of_casts_views_and_permutes_on_htp(installed):
    def f(x):
        turned, flat = x.permute(2, 0, 1), x.view(6, 4)
        return x.int().float(), (x > 0).int().float(), turned.permute(2, 0, 1), turned + 1, flat.view(4, 6), flat * 2

    check(Fn(f), (torch.randint(-9, 9, (2, 3, 4)) + 0.25,), whole=True)


def test_batch_norm_is_folded_only_into_constants(installed):
    def f(m, x, bias):
        return m.norm(m.conv(x)), m.norm(F.conv2d(x, m.conv.weight, bias))

    net = Net(f, conv=nn.Conv2d(2, 2, 1), norm=nn.BatchNorm2d(2))
    net.norm.running_var.fill_(4)
    edge = check(net, (torch.randn(1, 2, 3, 3), torch.randn(2)), whole=False)
    assert delegated_ops(edge).count("aten._native_batch_norm_legit_no_training.default") == 1


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "16a8w"])
def test_a_pad_of_the_last_axis_keeps_its_value(installed, mode):
    def f(m, x):
        channels = F.pad(m.conv(x), (0, 0, 0, 0, 0, 1), value=2.0)  # the last axis in NHWC
        appended = torch.cat([F.pad(x.sigmoid(), (0, 0, 1, 1)), torch.zeros(1, 4, 6, 2)], -1)
        pads = F.pad(x.relu(), (0, 1), value=1.0), F.pad(x.tanh(), (0, 2, 1, 1), value=-3.0), F.pad(x.exp(), (0, 1))
        return [padded * 2 for padded in (*pads, channels, appended)]

    check(Net(f, conv=nn.Conv2d(4, 4, 1)), (torch.randn(1, 4, 4, 6),), mode, whole=True)


@pytest.mark.slow
@settings(max_examples=10)
@given(*[st.tuples(st.integers(low, 5), st.integers(low, 5)) for low in (2, 1, 0, 4)], st.booleans())
def test_a_max_pool_keeps_its_values_when_its_padding_moves(kernel, stride, padding, size, ceil_mode):
    padding = [min(amount, side // 2) for amount, side in zip(padding, kernel)]
    pool = Fn(lambda x: F.max_pool2d(x, kernel, (2, stride[1]), padding, ceil_mode=ceil_mode))
    x = torch.randn(1, 2, size[0] + 1, size[1] + 1) - 4
    module = exir.to_edge(torch.export.export(pool, (x,))).exported_program().graph_module
    assume(any(padding))
    assert EncodedRules()(module).modified
    torch.testing.assert_close(module(x)[0], pool(x))
