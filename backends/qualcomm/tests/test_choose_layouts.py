import pytest
import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.utils import utils as qnn
from torch import nn

from etnpu.backends.qualcomm.tests import harness
from etnpu.backends.transforms.tests import layout_models
from etnpu.backends.transforms.tests.layout_models import between_convs, conv, image
from etnpu.exir.tests.toy import Fn, Net, param


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "name, mode, transposes",
    [("convnext_block", "8a8w", 2), ("conv_gru", "fp16", 3), ("channel_shuffle", "8a8w", 3)],
)
def test_the_fewest_transposes(qnn_ops, name, mode, transposes):
    harness.check(*getattr(layout_models, name)(), mode, whole=True)
    assert qnn_ops.count("Transpose") == transposes


def axis_ops(m, x):
    x = x[..., 1:].flip(-1).cumsum(2)
    x = F.pad(x, (1, 0, 0, 1)) - x.amax((2, 3), keepdim=True) + x.mean(1).unsqueeze(1)[:, :, :1, :1]
    return x.softmax(1) * m.gain + x[:, 0].unsqueeze(1) * 0.1


def axis_bound_ops(m, x):
    x = m.prelu(F.pad(x, (1, 1, 2, 0), mode="reflect"))
    return F.leaky_relu(torch.cat([x.topk(4, dim=1).values, F.max_pool2d(x, 3, 1, 1)[:, :4]], 1))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("mode", ["fp16", "16a8w"])
@pytest.mark.parametrize("ops", [axis_ops, axis_bound_ops])
def test_ops_with_axes_run_channels_last(qnn_ops, ops, mode):
    prelu = nn.PReLU(8)
    nn.init.uniform_(prelu.weight, -1, 1)
    harness.check(between_convs(ops, gain=param(8, 1, 1), prelu=prelu), image(), mode, whole=True, tolerance=0.02)
    assert qnn_ops.count("Transpose") == 2


def test_a_channels_last_model_needs_no_transpose(qnn_ops):
    net = Net(lambda m, x: m.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), conv=conv())
    harness.check(net, (torch.randn(1, 6, 10, 8),), whole=True)
    assert qnn_ops == ["Conv2d", "Reshape"]


def test_no_transpose_parts_a_convolution_from_its_activation(qnn_ops):
    harness.check(nn.Sequential(conv(), nn.ReLU()), image(), whole=True)
    assert qnn_ops == ["Transpose", "Conv2d", "Relu", "Transpose"]


def test_a_constant_is_read_in_two_layouts(qnn_ops):
    gain = torch.randn(1, 8, 6, 10).contiguous(memory_format=torch.channels_last)
    net = Net(lambda m, x, y: (m.b(m.a(x) * m.gain), y * m.gain), a=conv(), b=conv(), gain=gain)
    harness.check(net, image() + image(), whole=True)
    assert qnn_ops.count("Transpose") == 2


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_outputs_of_one_shape_keep_their_order(installed, mode):
    def outputs(m, x):
        first, last = m.conv(x), x.tanh()
        halves = torch.cat([first, last], 1).sigmoid().chunk(2, 1)
        return first, last, *halves, last.transpose(2, 3), (x * 2).transpose(2, 3).transpose(2, 3), first + last

    harness.check(Net(outputs, conv=conv()), (torch.randn(1, 8, 8, 8),), mode, whole=True)


def test_masks_and_indices_are_transposed_as_htp_allows(installed):
    def heads(x):
        y = F.max_pool2d(x, 2, 2)
        return y > 1, y.argmax(1), y.topk(2, dim=1).indices

    harness.check(Fn(heads), (torch.randperm(960).view(2, 8, 6, 10) / 256,), whole=True)


def test_tiles_keep_the_axis_that_the_model_gave_them(installed):
    tiles = lambda m, x: (x + x[:, :1].expand(x.shape) * 0.1).repeat(1, 1, 2, 1)
    harness.check(between_convs(tiles), image(), whole=True)


def test_a_sampling_grid_is_not_transposed(qnn_ops):
    def warp(m, x, grid):
        return F.grid_sample(F.grid_sample(x, grid, align_corners=False), m.grid, align_corners=False)

    net = Net(warp, grid=torch.rand(1, 4, 3, 2) * 2 - 1)
    harness.check(net, (*image(), torch.rand(1, 5, 7, 2) * 2 - 1), whole=True, tolerance=0.02)
    assert qnn_ops == ["Transpose", "GridSample", "GridSample", "Transpose"]


def test_a_matmul_after_a_channels_last_op_keeps_its_layout(installed):
    net = Net(lambda m, x, y: torch.bmm(m.norm(x), y).softmax(1), norm=nn.BatchNorm1d(4))
    harness.check(net, (torch.randn(2, 4, 4), torch.randn(2, 4, 4)), whole=True)


def test_dumped_tensors_keep_the_layouts_that_the_debugger_expects(qnn_ops):
    options = qnn.generate_htp_compiler_spec(use_fp16=True)
    specs = qnn.generate_qnn_executorch_compiler_spec(harness.SOC, options, dump_intermediate_outputs=True)
    qnn.to_edge_transform_and_lower_to_qnn(between_convs(lambda m, x: x.tanh()), image(), specs)
    assert qnn_ops.count("Transpose") == 4
