import pytest
import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn
from hypothesis import given, settings, strategies as st
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from etnpu.backends.qualcomm._passes.decompose_unencodable_qdq import DecomposeUnencodableQdq
from etnpu.backends.qualcomm.tests.harness import SOC, check, run, specs
from etnpu.exir.tests.toy import Fn, Net, assert_matches, delegated_ops

decomposed, torchao = torch.ops.quantized_decomposed, torch.ops.torchao


def dynamic(x):
    encoding = *decomposed.choose_qparams.tensor(x, -128, 127, 1e-5, torch.int8), -128, 127, torch.int8
    return decomposed.dequantize_per_tensor.tensor(decomposed.quantize_per_tensor.tensor(x, *encoding), *encoding)


def per_channel(x, scales, zero_points, axis):
    encoding = scales, zero_points, axis, -8, 7, torch.int8
    return decomposed.dequantize_per_channel(decomposed.quantize_per_channel(x, *encoding), *encoding)


def per_block(x, scales, zero_points, block):
    encoding = block, scales, zero_points, torch.int8
    return torchao.dequantize_affine(torchao.quantize_affine(x, *encoding), *encoding)


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=3), st.data())
def test_the_arithmetic_equals_eager(tiles, data):
    x = torch.randn([count * block for count, block in tiles])
    axis = data.draw(st.none() | st.integers(0, len(tiles) - 1))
    if axis is None:
        f, counts = lambda *args: per_block(*args, [block for _, block in tiles]), [count for count, _ in tiles]
    else:
        f, counts = lambda *args: per_channel(*args, axis), [x.shape[axis]]
    inputs = x, torch.rand(counts) / 4 + 0.01, torch.randint(-3, 4, counts)
    program = torch.export.export(Fn(f), inputs)
    DecomposeUnencodableQdq(program)(program.graph_module)
    program.graph_module.recompile()
    assert {node.target.namespace for node in program.graph.nodes if node.op == "call_function"} == {"aten"}
    torch.testing.assert_close(program.module()(*inputs), f(*inputs))


def test_dynamic_quantization_lowers_and_the_linear_is_delegated(installed):
    net = Net(lambda m, x: m.fc(dynamic(x)), fc=nn.Linear(8, 8))
    edge = check(net, (torch.randn(2, 8),), more_inputs=[(torch.randn(2, 8) * 9,)], whole=False)
    assert "aten.linear.default" in delegated_ops(edge)


@pytest.mark.one_in(2)
@torch.no_grad()
@pytest.mark.parametrize("skipped", [False, True])
def test_blockwise_weights_stay_an_encoding_or_are_repaired(installed, skipped):
    x = torch.randn(1, 32, 2, 2)
    quantizer = QnnQuantizer(soc_model=SOC)
    quantizer.set_default_quant_config(QuantDtype.use_16a4w_block, is_conv_per_channel=True)
    quantizer.set_block_size_map({"conv2d": (1, 16, 1, 1)})
    observed = prepare_pt2e(
        torch.export.export(nn.Sequential(nn.Conv2d(32, 32, 1), nn.Tanh()), (x,)).module(), quantizer
    )
    observed(x)
    quantized = convert_pt2e(observed)
    wanted = quantized(x)
    skips = {"aten.convolution.default"} if skipped else set()
    edge = to_edge_transform_and_lower_to_qnn(quantized, (x,), specs("16a8w"), skip_node_op_set=skips)
    assert ("torchao.dequantize_affine.default" in delegated_ops(edge)) != skipped
    assert_matches(run(edge, (x,))[0], [wanted], 0.04)
