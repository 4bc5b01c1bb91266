"""Forms of ordinary ops on which stock aborts, crashes or is silently wrong."""

import pytest
import torch
import torch.nn.functional as F
from executorch.runtime import Runtime
from hypothesis import given, settings
from hypothesis import strategies as st

from etnpu.backends.qualcomm._passes.decompose_missing_ops import DecomposeMissingOps
from etnpu.backends.qualcomm._passes.misread_axes import CumsumAlongLastDim, ScaleBeforeExpanding
from etnpu.backends.qualcomm._passes.ungroup_transposed_convs import ungroup_transposed_convs
from etnpu.backends.qualcomm.quantizer.block_biases import add_biases_afterwards
from etnpu.backends.qualcomm.tests import harness
from etnpu.backends.qualcomm.tests.harness import check, lower
from etnpu.exir.tests.toy import Fn, Net, assert_matches, delegated_ops, param

ON_HTP = {
    "average_pools": lambda x: (
        F.avg_pool1d(x[0], 3, 1, 1),
        F.avg_pool2d(x, (3, 5), 1, (1, 2)),
        F.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, 3, 2, 1, divisor_override=4),
        F.avg_pool2d(x, 4, 1, 2),
    ),
    "nearest": lambda x: (F.interpolate(x, (9, 4)), F.interpolate(x, scale_factor=1.7)),
    "max_pool_without_stride": lambda x: F.max_pool2d(x, 2),
    "padded_even_max_pools": lambda x: [F.max_pool2d(x[..., 1:, 1:] - 4, kernel, 2, 1) for kernel in (2, 4, (3, 2))],
    "select_of_rank_5": lambda x: x.view(2, 1, 5, 1, 7).expand(2, 2, 5, 3, 7).masked_fill(torch.arange(7) > 3, 1.0),
    "scaled_tile": lambda x: (x + x[..., 1:2].expand_as(x) * 0.1, x[..., :1].expand(3, 2, 5, 4) / 3),
    "padded_3d_average_pool": lambda x: F.avg_pool3d(x.view(1, 1, 2, 5, 7), 2, 1, 1, count_include_pad=False),
    "norms_that_keep_dims": lambda x: [torch.linalg.vector_norm(x, order, keepdim=True) for order in (1, 2)],
    "running_sums": lambda x: (x.cumsum(1), x.cumsum(-2), x[0, 0].cumsum(0)),
    "elus": lambda x: (F.selu(x), F.celu(x, 0.5)),
}
ANYWHERE = {
    "max_with_indices": lambda m, x: (*x[0].max(1), x.min(-1, True).indices),
    "float64": lambda m, x: (x.tanh().double(), (x * m.weight.double().sum()).float(), (x.double() * m.scale).float()),
    "in_place_selu": lambda m, x: F.selu(x.neg(), inplace=True),
    "inexact_bilinear": lambda m, x: F.interpolate(x, scale_factor=0.6, mode="bilinear"),
    "distances_and_norms": lambda m, x: (torch.cdist(x[0], x[0], 1), torch.linalg.vector_norm(x, keepdim=True)),
    "unbatched_pad": lambda m, x: F.pad(x, (1,) * 6, "reflect"),
    "computed_conv_weights": lambda m, x: (F.conv1d(x[0], m.weight * x.mean()), F.conv1d(x[0], x[0, :, :, :3])),
    "cross_entropy": lambda m, x: F.cross_entropy(x, x.argmin(1)),
    "softmax_of_rank_0_and_6": lambda m, x: (x.sum().softmax(0), x.view(2, 1, 5, 1, 7, 1).softmax(0)),
    "unfold": lambda m, x: (F.unfold(x, (2, 3), padding=1, stride=(1, 2)), F.unfold(x, 2, stride=2)),
    "empty_repeat": lambda m, x: (x.repeat(0, 1, 1, 1), x.tanh()),
    "channels_last_result": lambda m, x: x.tanh().to(memory_format=torch.channels_last),
    "reductions_of_a_scalar": lambda m, x: (x.max().sum(0), x.min().amax(-1, True), (x.max() > 0).any(0)),
    "pdist": lambda m, x: F.pdist(x[0, 0], 1),
    "max_pool_padded_at_the_start": lambda m, x: F.max_pool2d(F.pad(x.tanh(), (1, 0, 1, 0), value=-torch.inf), 2),
    "even_max_pool_of_a_pad": lambda m, x: F.max_pool2d(F.pad(x[..., 1:, 1:] - 4, (1,) * 4, value=-9.0), 2),
    "select_with_alternating_broadcasts": lambda m, x: torch.where(
        x.view(2, 1, 5, 1, 7) > 0, x[0, 0, :2, :3].reshape(1, 2, 1, 3, 1), x.view(2, 1, 5, 1, 7)
    ),
    "scaled_repeat": lambda m, x: x[..., 1:2].repeat(1, 1, 1, 7) * 0.1,
    "alpha": lambda m, x: (torch.rsub(x, x.tanh(), alpha=2), x.neg().add_(x.tanh(), alpha=3)),
}


@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
@pytest.mark.parametrize("name", ON_HTP)
def test_the_form_is_right_in_one_delegate(installed, name, mode):
    check(Fn(ON_HTP[name]), (torch.randn(1, 2, 5, 7),), mode, whole=True)


@pytest.mark.parametrize("name", ANYWHERE)
def test_the_form_is_right(installed, name):
    net = Net(ANYWHERE[name], weight=param(2, 5, 3), scale=torch.randn(7, dtype=torch.float64))
    check(net, (torch.randn(1, 2, 5, 7).half().float(),))


def test_a_layer_that_is_called_on_two_ranges(installed):
    net = Net(lambda m, x: (m.conv(x * 20), m.conv(x * 0.3)), conv=torch.nn.Conv2d(3, 4, 3))
    check(net, (torch.randn(1, 3, 6, 6),), "8a8w", whole=True)


def test_fp16_pools_and_powers_are_right_on_v68(installed, monkeypatch):
    monkeypatch.setattr(harness, "SOC", harness.QcomChipset.SM8350)
    x = torch.randn(1, 2, 6, 6) - 4
    check(Fn(lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 3, 2, ceil_mode=True))), (x,), whole=True)
    check(Fn(lambda x: (F.max_pool2d(F.pad(x, (1,) * 4, value=-9.0), 3), 2.0**x)), (x,))


def test_fp16_pads_stay_on_v68(installed, monkeypatch):
    monkeypatch.setattr(harness, "SOC", harness.QcomChipset.SM8350)
    pads = lambda x: (F.pad(x.relu(), (0, 1), value=1.0).tanh(), F.pad(x.tanh(), (0, 2, 1, 1), value=-3.0).tanh())
    check(Fn(pads), (torch.randn(1, 4, 4, 6),), whole=True)


def test_a_cast_from_input_to_output_is_exact(installed):
    check(Fn(lambda x: (x.int(), x.tanh())), (torch.tensor([4.9999, -4.9999, 0.6, -2.5, 3001.5]),), whole=True)


def test_a_cast_of_8_bit_values_drops_the_fraction(installed):
    x = torch.arange(-12, 12).view(2, 3, 4) / 4 + 0.125
    check(Fn(lambda x: (x.long(), x.round().int(), x.int() * 1.0 + x)), (x,), "8a8w", whole=True)


@torch.no_grad()
def test_a_layer_quantized_in_blocks_adds_its_bias_afterwards(installed):
    layer, x = torch.nn.Linear(64, 32), torch.randn(3, 64)
    layer.weight.copy_(torch.randint(-1, 2, (32, 64)) / 4)  # Exact in four bits.
    layer.bias.copy_(torch.randn(32) * 3)
    quantizer = harness.QnnQuantizer(soc_model=harness.SOC)
    quantizer.set_default_quant_config(harness.QuantDtype.use_16a4w_block)
    quantizer.set_block_size_map({"linear": (1, 32)})
    observed = harness.prepare_pt2e(torch.export.export(layer, (x,)).module(), quantizer)
    observed(x)
    edge = harness.qnn.to_edge_transform_and_lower_to_qnn(harness.convert_pt2e(observed), (x,), harness.specs("16a8w"))
    assert {"aten.linear.default", "aten.add.Tensor"} <= set(delegated_ops(edge))
    assert_matches(harness.run(edge, (x,))[0], [layer(x)], 0.02)


@settings(max_examples=6)
@given(st.sets(st.sampled_from(["linear", "linear_1", "linear_2"])))
def test_layers_with_their_biases_taken_out_equal_eager(names):
    net = Net(lambda m, x: m.a(m.b(y := m.a(x))) + y, a=torch.nn.Linear(3, 3), b=torch.nn.Linear(3, 3, bias=False))
    x = torch.randn(2, 3)
    module = torch.export.export(net, (x,)).module()
    assert add_biases_afterwards(module, names) == bool(names - {"linear_1"})
    module.recompile()
    torch.testing.assert_close(module(x), net(x))


def test_16_bit_bicubic_resizes(installed):
    forms = [(2, True), (2, False), (4, True), (3, True)]
    resize = lambda x: [F.interpolate(x, scale_factor=by, mode="bicubic", align_corners=align) for by, align in forms]
    check(Fn(resize), (torch.randn(1, 2, 4, 4),), "16a8w", whole=True)


def grouped_transposed_conv(dims, groups, inputs, outputs):
    conv = getattr(torch.nn, f"ConvTranspose{dims}d")(groups * inputs, groups * outputs, 2, 2, groups=groups)
    conv.weight.data *= torch.linspace(0.3, 2, outputs).view(-1, *[1] * dims)
    return conv, torch.randn(1, groups * inputs, *[3] * dims)


@pytest.mark.parametrize(
    "dims, groups, mode, whole",
    [(2, 2, "8a8w", True), (3, 2, "8a8w", True), (2, 33, "8a8w", False), (3, 2, "fp16", False)],
)
def test_grouped_transposed_convolutions(installed, dims, groups, mode, whole):
    conv, x = grouped_transposed_conv(dims, groups, 3, 4)
    check(conv, (x,), mode, whole=whole)


@settings(max_examples=10)
@given(st.integers(2, 3), st.integers(2, 4), st.integers(1, 3), st.integers(1, 3))
def test_ungrouped_transposed_convolutions_equal_eager(dims, groups, inputs, outputs):
    conv, x = grouped_transposed_conv(dims, groups, inputs, outputs)
    module = torch.export.export(conv, (x,)).module()
    assert ungroup_transposed_convs(module)
    module.recompile()
    torch.testing.assert_close(module(x), conv(x))


def test_integer_products_are_exact_on_htp(installed):
    a, b = torch.randint(-40000, 40000, (2, 3, 4), dtype=torch.int32)
    check(Fn(lambda a, b: (a * b, a * 7)), (a, b), whole=True)


def test_a_size_can_be_returned(installed):
    x, dynamic = torch.randn(4, 3), (({0: torch.export.Dim("rows", max=4)},),)
    edge = lower(Fn(lambda x: (x.tanh(), x.shape[0] * 2)), (x,), dynamic_shapes=dynamic)
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    assert program.load_method("forward").execute([x[:3]])[1] == 6


def assert_rewrite_is_equal(f, x, rewrite=DecomposeMissingOps):
    module = torch.export.export(Fn(f), (x,)).module()
    rewrite()(module)
    module.recompile()
    torch.testing.assert_close(module(x), f(x))


@settings(max_examples=25)
@given(st.integers(1, 3), st.booleans(), st.booleans(), st.booleans(), st.data())
def test_rewritten_average_pools_equal_eager(dims, batched, ceil_mode, count_include_pad, data):
    kernel, stride = (data.draw(st.lists(st.integers(1, 4), min_size=dims, max_size=dims)) for _ in range(2))
    padding = [data.draw(st.integers(0, size // 2)) for size in kernel]
    divisor = data.draw(st.lists(st.integers(1, 5), max_size=dims > 1))
    x = torch.randn(*[2] * (1 + batched), *(size + data.draw(st.integers(0, 4)) for size in kernel))
    pool = getattr(F, f"avg_pool{dims}d")
    assert_rewrite_is_equal(lambda x: pool(x, kernel, stride, padding, ceil_mode, count_include_pad, *divisor), x)


@settings(max_examples=15)
@given(st.fixed_dictionaries({"size": st.integers(1, 12)}) | st.fixed_dictionaries({"scale_factor": st.floats(0.5, 3)}))
def test_rewritten_nearest_resizes_equal_eager(options):
    assert_rewrite_is_equal(lambda x: F.interpolate(x, **options), torch.randn(1, 2, 3, 4))


@settings(max_examples=8)
@given(st.floats(0.2, 3), st.floats(0.2, 3), st.floats(0.2, 3))
def test_rewritten_elus_equal_eager(alpha, scale, input_scale):
    assert_rewrite_is_equal(
        lambda x: (torch.ops.aten.elu(x, alpha, scale, input_scale), F.celu(x, alpha)), torch.randn(9)
    )


@settings(max_examples=8)
@given(st.lists(st.integers(1, 3), max_size=3), st.sampled_from([1, 2, torch.inf]), st.sampled_from([0, -1]))
def test_rewritten_norms_and_reductions_of_scalars_equal_eager(shape, order, dim):
    def reductions(x):
        return torch.linalg.vector_norm(x, order, keepdim=True), x.max().mean(dim, True), (x.min() > 0).all(dim)

    assert_rewrite_is_equal(reductions, torch.randn(shape))


def in_8_bits(x, scale):
    ops, encoding = torch.ops.quantized_decomposed, (scale, 0, 0, 255, torch.uint8)
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *encoding), *encoding)


@settings(max_examples=12)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.data())
def test_moved_sums_and_scales_equal_eager(shape, data):
    x, dim = torch.rand(shape) + 1, data.draw(st.integers(-len(shape), len(shape) - 1))
    assert_rewrite_is_equal(
        lambda x: in_8_bits(in_8_bits(x, 1 / 64).cumsum(dim), 1 / 32).view(-1), x, CumsumAlongLastDim
    )
    scaled = lambda tile: ((tile * 2).view(-1), tile / 3, x.sum() / tile)
    assert_rewrite_is_equal(lambda x: scaled(x.narrow(dim, 0, 1).expand(2, *shape)), x, ScaleBeforeExpanding)
