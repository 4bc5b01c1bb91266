"""The rewrites that save cycles inside a delegate: each keeps eager's answer, and leaves the cheap form."""

import random
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.utils import utils as qnn
from hypothesis import assume, example, given, settings, strategies as st
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from etnpu.backends.qualcomm._passes import split_heads
from etnpu.backends.qualcomm._passes.fill_tiles import fill_tiles
from etnpu.backends.qualcomm._passes.propagate_view_copy_permute_pass import PropagateHtpViewCopyPermutePass
from etnpu.backends.qualcomm.cost.estimate import estimated_cycles
from etnpu.backends.qualcomm.cost.model import transpose_cycles
from etnpu.backends.qualcomm.tests import harness
from etnpu.backends.transforms.layout.cheapest_stages import cheapest_stages
from etnpu.backends.transforms.layout.rearrangement import Transposition
from etnpu.backends.transforms.tests.random_graphs import random_graph
from etnpu.exir.tests.toy import Fn, Net, assert_matches, cpu_ops, delegates, param


@pytest.fixture
def splitting_small_layers(monkeypatch):
    monkeypatch.setattr(split_heads, "LEAST_ELEMENTS", 0)


def highest_rank(graph):
    """Of any op but a reshape, or the conversion of an input or output."""
    ops = (node for node in graph.nodes if node.op == "call_function" and not re.search("view|quantize", node.name))
    return max(getattr(node.meta["val"], "ndim", 0) for node in ops)


def grouped_attention(m, x, mask):
    q, k, v = (layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (m.q, m.k, m.v))
    q, k = (each * m.cos + torch.cat([-each[..., 4:], each[..., :4]], -1) * m.sin for each in (q, k))
    return F.scaled_dot_product_attention(3 * q, k, v, mask, enable_gqa=True).transpose(1, 2).flatten(2)


def grouped():
    layers = {"q": nn.Linear(16, 32), "k": nn.Linear(16, 16), "v": nn.Linear(16, 16)}
    net = Net(grouped_attention, **layers, cos=torch.randn(6, 8), sin=torch.randn(6, 8))
    return net, (torch.randn(1, 6, 16), torch.randn(1, 1, 6, 6))


def window_attention(m, x):
    windows = x.view(1, 2, 3, 2, 3, 16).transpose(2, 3).reshape(4, 9, 16)
    q, k, v = m.qkv(windows).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
    mixed = (((q * 0.7) @ k.transpose(-1, -2) + m.bias).softmax(-1) @ v).transpose(1, 2)
    return mixed.reshape(1, 2, 2, 3, 3, 16).transpose(2, 3).reshape(x.shape)


def windows():
    return Net(window_attention, qkv=nn.Linear(16, 48), bias=param(2, 9, 9)), (torch.randn(1, 6, 6, 16),)


def multihead():
    net = Net(lambda m, x, mask: m.layer(x, x, x, attn_mask=mask, need_weights=False)[0])
    net.layer = nn.MultiheadAttention(16, 2)
    return net, (2 * torch.randn(5, 3, 16), (torch.rand(6, 5, 5) < 0.3) & ~torch.eye(5, dtype=torch.bool))


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "model, mode, heads",
    [(grouped, "fp16", 4), (grouped, "16a8w", 4), (windows, "fp16", 2), (windows, "8a8w", 2), (multihead, "fp16", 6)],
)
def test_attention_runs_one_head_at_a_time(qnn_ops, splitting_small_layers, model, mode, heads):
    harness.check(*model(), mode, tolerance={"fp16": 0.01, "16a8w": 0.04, "8a8w": 0.08}[mode])
    assert qnn_ops.count("Softmax") == heads
    assert highest_rank(qnn_ops.graph) <= 4
    if model is grouped:
        assert qnn_ops.count("Transpose") == 2 and "Tile" not in qnn_ops


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_a_small_layer_stays_whole_and_has_no_transpose_of_rank_five(qnn_ops, mode):
    harness.check(*windows(), mode, tolerance=0.01 if mode == "fp16" else 0.08)
    assert qnn_ops.count("Softmax") == 1
    assert highest_rank(qnn_ops.graph) <= 4


def test_use_mha2sha_splits_every_layer(qnn_ops):
    model, inputs = grouped()
    options = qnn.generate_htp_compiler_spec(use_fp16=True)
    specs = qnn.generate_qnn_executorch_compiler_spec(harness.SOC, options, use_mha2sha=True)
    edge = qnn.to_edge_transform_and_lower_to_qnn(model, inputs, specs)
    assert (len(delegates(edge)), cpu_ops(edge), qnn_ops.count("Softmax")) == (1, [], 4)
    assert_matches(harness.run(edge, inputs)[0], [model(*inputs).detach()], 0.01)


@pytest.mark.slow
def test_packed_attention_costs_what_separate_projections_do(installed):
    def attention(m, x, projections):
        return F.scaled_dot_product_attention(*projections(m, x)).transpose(1, 2).flatten(2)

    packed = lambda m, x: m.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4).unbind()
    apart = lambda m, x: [layer(x).unflatten(-1, (2, 64)).transpose(1, 2) for layer in m.apart]
    layers = {"qkv": nn.Linear(128, 384), "apart": nn.ModuleList(nn.Linear(128, 128) for _ in "qkv")}
    nets = [Net(lambda m, x, form=form: attention(m, x, form), **layers) for form in (packed, apart)]
    cycles = [estimated_cycles(harness.lower(net, (torch.randn(1, 96, 128),)).exported_program()) for net in nets]
    assert cycles[0] < 1.2 * cycles[1]


def scaled_scores(m, x):
    return ((m.q(x) * 0.5) @ (m.k(x) / 4).transpose(1, 2) * 0.25).softmax(-1)


def scaled_and_returned(m, x):
    q, k = m.q(x), m.k(x)
    return ((q * 0.125) @ k.transpose(1, 2) * 0.25).softmax(-1), q, k


def scaled_after_a_bend(m, x):
    return ((m.q(x).tanh() * 0.25) @ m.k(x).tanh().transpose(1, 2)).softmax(-1)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("mode", ["fp16", "16a8w"])
@pytest.mark.parametrize("forward, products", [(scaled_scores, 0), (scaled_and_returned, 1), (scaled_after_a_bend, 1)])
def test_factors_go_into_weights_that_nothing_else_sees(qnn_ops, forward, products, mode):
    net = Net(forward, q=nn.Linear(16, 16), k=nn.Linear(16, 16))
    before = net.q.weight.detach().clone()
    harness.check(net, (6 * torch.randn(2, 5, 16),), mode, tolerance=0.03)
    assert qnn_ops.count("ElementWiseMultiply") + qnn_ops.count("ElementWiseDivide") == products
    assert torch.equal(net.q.weight, before)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_ops_of_rank_five_run_in_four(qnn_ops, mode):
    def forward(x, y):
        return torch.cat([(x + y).sigmoid()[:, :, 1:], x[:, :, :1]], 2).mean(3, keepdim=True).flatten(3)

    harness.check(Fn(forward), (torch.randn(2, 3, 4, 5, 6), torch.randn(2, 3, 1, 5, 6)), mode)
    assert highest_rank(qnn_ops.graph) == 4


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_random_graphs_keep_their_values_in_four_dims(seed):
    torch.manual_seed(seed)
    module, inputs = random_graph(random.Random(seed))
    wanted, rules = module(*inputs), PropagateHtpViewCopyPermutePass(None)
    for node in module.graph.nodes:
        if isinstance(node.meta.get("val"), torch.Tensor):
            node.meta["val"] = node.meta["val"].contiguous()
    with mock.patch("etnpu.backends.qualcomm._passes.fill_tiles._LEAST_ELEMENTS", 0):
        fill_tiles(module, rules, ())
    rules(module)
    module.recompile()
    torch.testing.assert_close(tuple(module(*inputs)), tuple(wanted), atol=1e-4, rtol=1e-4)


def per_channel(module, inputs):
    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype.use_16a8w, is_linear_per_channel=True)
    observed = prepare_pt2e(torch.export.export(module, inputs).module(), quantizer)
    observed(*inputs)
    return convert_pt2e(observed)


@pytest.mark.one_in(2)
@torch.no_grad()
@pytest.mark.parametrize("order", [(3, 2, 8), (2, 3, 8)])
def test_a_packed_projection_is_cut_with_the_scales_of_its_rows(qnn_ops, order):
    def forward(m, x):
        q, k, v = (part.transpose(1, 2) for part in m.qkv(x).unflatten(-1, order).unbind(2 + order.index(3)))
        return ((q * 0.25) @ k.transpose(2, 3)).softmax(-1) @ v

    net, inputs = Net(forward, qkv=nn.Linear(16, 48)), (torch.randn(2, 5, 16),)
    net.qkv.weight *= 0.2 + 3 * torch.rand(48, 1)
    edge = qnn.to_edge_transform_and_lower_to_qnn(per_channel(net, inputs), inputs, harness.specs("16a8w"))
    assert_matches(harness.run(edge, inputs)[0], [net(*inputs)], 0.03)
    assert (qnn_ops.count("FullyConnected"), qnn_ops.count("ElementWiseMultiply")) == (3, 0)


@settings(max_examples=30)
@given(st.lists(st.sampled_from([2, 3, 64, 1024]), min_size=5, max_size=6), st.randoms())
@example([2] * 6, None)
def test_no_transposition_is_written_in_more_than_four_dims(sizes, rng):
    order = rng.sample(range(len(sizes)), len(sizes)) if rng else range(len(sizes))[::-1]
    whole = Transposition.of(tuple(sizes), tuple(order))
    assume(whole)
    assert all(len(stage.sizes) <= 4 for stage in cheapest_stages(whole, transpose_cycles))


def test_a_pointwise_op_between_an_input_and_an_output_of_rank_five_is_not_reshaped(qnn_ops):
    harness.check(Fn(lambda x: (x + x).relu()), (torch.randn(2, 3, 4, 5, 6),))
    assert "Reshape" not in qnn_ops
