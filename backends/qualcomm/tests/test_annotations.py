"""Quantized models whose encodings stock's annotators get wrong."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves

import etnpu
from etnpu.backends.qualcomm.tests.harness import check, quantize
from etnpu.exir.tests.toy import Fn, Net, assert_matches

pytestmark = pytest.mark.usefixtures("installed")

SHARING = {
    "cat": lambda x, y: torch.cat([x.tanh(), y]),
    "cat of a piece": lambda x, y: (torch.cat([y.chunk(2)[0], x]), y.chunk(2)[1] + 1),
    "stack": lambda x, y: torch.stack([x.sigmoid(), y, x], 1),
    "slice_scatter": lambda x, y: x.slice_scatter(y[:, :2], 1, 1, 3),
    "select_scatter": lambda x, y: x.select_scatter(y[0], 0, 1),
    "unbind": lambda x, y: [row + 1 for row in y.unbind(1)],
    "topk": lambda x, y: (y.topk(1, largest=False)[0].abs() + y,),
    "index_select": lambda x, y: (y.index_select(0, torch.tensor([0])) + y,),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", SHARING)
@settings(max_examples=3)
@given(st.integers(0, 2**31), st.sampled_from([0.05, 20]))
def test_a_shared_encoding_covers_all_that_share_it(name, seed, ratio):
    torch.manual_seed(seed)
    inputs = torch.randn(2, 6), torch.randn(2, 6) * torch.tensor([[1], [5]]) * ratio
    with etnpu.installed():
        module = quantize(Fn(SHARING[name]), inputs, "16a8w", more_inputs=[inputs] * 5)
    assert_matches(tree_leaves(module(*inputs)), tree_leaves(SHARING[name](*inputs)), 1e-3)


def test_integers_and_masks_get_no_encoding():
    def f(x, i, mask):
        joined = torch.stack([i, i]).slice_scatter(i[None], 0, 0, 1)
        return x * 2, i.chunk(2)[1], mask.split(1)[0], joined, i.argmax(), i.index_copy(0, i[:1], i[1:2])

    check(Fn(f), (torch.randn(4), torch.tensor([1, 0, 3, 2]), torch.rand(4) > 0.5), "16a8w", whole=False)


def test_an_input_that_is_only_read_as_a_mask_keeps_its_small_values():
    def f(x, y):
        return x.logical_xor(y > 0), x.all(1), x.count_nonzero(1), torch.where(x == 0, y, y.tanh())

    check(Fn(f), (torch.tensor([[9, 0.01, -7, 3], [0, 0, -0.02, 0]]), torch.arange(-1.5, 2)), "8a8w")


@pytest.mark.one_in(2)
@pytest.mark.parametrize("bias", [4.0, -70.0])
def test_a_large_bias_keeps_its_sign(bias):
    norm = nn.LayerNorm(16)
    norm.bias.data[:2] = torch.tensor([bias, -bias])
    check(norm, (torch.randn(1, 8, 16),), "16a8w")


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["8a8w", "16a8w"])
def test_a_channel_with_next_to_no_weights_keeps_its_bias(mode):
    conv = nn.Conv2d(3, 4, 3)
    conv.weight.data[0] *= 1e-5
    conv.bias.data[0] = 2.0
    check(conv, (torch.randn(1, 3, 6, 6),), mode)


def test_a_pruned_channel_keeps_its_bias_in_16_bits():
    conv = nn.Conv1d(5, 5, 1, groups=5)
    conv.weight.data[1], conv.bias.data[1] = 0, 2.0
    check(conv, (torch.randn(1, 5, 5) * 0.1,), "16a8w", tolerance=0.01)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["8a8w", "16a8w"])
def test_a_layer_that_was_calibrated_on_zeros_keeps_its_bias(mode):
    check(Net(lambda m, x: m.conv(x * 0), conv=nn.Conv2d(3, 4, 3)), (torch.randn(1, 3, 4, 4),), mode)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["8a8w", "16a8w"])
def test_a_call_on_zeros_does_not_coarsen_the_weights_of_another_call(mode):
    cell = Net(lambda m, x, state: m.conv(m.conv(state) + x), conv=nn.Conv2d(4, 4, 3, padding=1))
    check(cell, (torch.randn(1, 4, 6, 6), torch.zeros(1, 4, 6, 6)), mode, tolerance=0.03)


def test_a_slice_is_not_rounded_again():
    x = torch.randn(4, 6) * torch.tensor([[1], [1], [1], [9]])
    whole, part, row = quantize(Fn(lambda x: (y := x * 2, y[:2], y[1])), (x,), "8a8w")(x)
    assert torch.equal(part, whole[:2])
    assert torch.equal(row, whole[1])


def _norm(channels):
    norm = nn.BatchNorm1d(channels)
    for tensor in (norm.weight.data, norm.bias.data, norm.running_mean):
        tensor.normal_()
    return norm


NOT_TO_FOLD = {
    "the layer is read twice": lambda m, x: (m.a(y := m.conv(x)), y),
    "two norms": lambda m, x: (m.a(m.conv(x)), m.b(m.conv(x * 2))),
    "the weight is read elsewhere": lambda m, x: (m.a(m.conv(x)), x.mean() * m.conv.weight),
    "no batch": lambda m, x: m.a(m.conv(x[0])),
    "a linear layer is read twice": lambda m, x: (m.a(y := m.fc(x[:, 0])), y),
}


@pytest.mark.parametrize("name", NOT_TO_FOLD)
@torch.no_grad()
def test_a_batch_norm_is_folded_only_where_that_is_sound(name):
    model = Net(NOT_TO_FOLD[name], conv=nn.Conv1d(3, 4, 3), fc=nn.Linear(6, 4), a=_norm(4), b=_norm(4)).eval()
    x = torch.randn(2, 3, 6)
    assert_matches(tree_leaves(quantize(model, (x,), "16a8w")(x)), tree_leaves(model(x)), 0.02)


@torch.no_grad()
def test_a_batch_norm_after_each_call_of_a_layer_is_folded():
    model = Net(lambda m, x: m.a(m.conv(m.a(m.conv(x)))), conv=nn.Conv1d(4, 4, 3), a=_norm(4)).eval()
    x = torch.randn(2, 4, 6)
    quantized = quantize(model, (x,), "16a8w")
    assert sum("conv" in str(node.target) for node in quantized.graph.nodes if node.op == "call_function") == 2
    assert_matches([quantized(x)], [model(x)], 0.03)


def _box_decoding(m, x):
    y = m.head(x).sigmoid()
    y[..., :2] = y[..., :2] * 2 - 0.5
    y[..., 2:4] **= 2
    y[0].zero_()
    return y


def _write_to_a_transpose(m, x):
    y = m.head(x)
    y.transpose(1, 2)[..., [0]] = 1
    return y * 2


@pytest.mark.one_in(3)
@pytest.mark.parametrize("f", [_box_decoding, _write_to_a_transpose])
@pytest.mark.parametrize("mode", ["8a8w", "16a8w"])
def test_a_write_in_place_is_kept(f, mode):
    check(Net(f, head=nn.Linear(8, 6)), (torch.randn(2, 5, 8),), mode, tolerance=0.03, whole=f is _box_decoding)


def test_layers_without_weights_are_annotated():
    check(Fn(lambda x: (F.layer_norm(x, [4]), F.group_norm(x, 1))), (torch.randn(2, 3, 4),), "8a8w")
