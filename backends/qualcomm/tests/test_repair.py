import pytest
import torch
import torch.nn.functional as F
from executorch import exir
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.partition.utils import get_skip_decomp_table
from torch import nn

import etnpu
from etnpu.backends.qualcomm.tests.harness import check, lower, run, specs
from etnpu.exir.graph.provenance import source_line
from etnpu.exir.passes import repair
from etnpu.exir.tests.toy import Fn, Net, assert_matches, cpu_nodes, cpu_ops, delegated_ops, delegates, param

pytestmark = pytest.mark.usefixtures("installed")

aten, torchao, decomposed = torch.ops.aten, torch.ops.torchao, torch.ops.quantized_decomposed
SKIP_LINEAR = {"skip_node_op_set": {aten.linear.default}}
INDEX = torch.tensor([3, 0]).expand(1, 4, 4, 2).contiguous()


def affine(m, x):
    encoding = [1, 1, 1, 4], m.scales.view(1, 4, 4, 1), torch.zeros(1, 4, 4, 1, dtype=torch.int8), torch.int8, -128, 127
    return torchao.dequantize_affine(torchao.quantize_affine(x, *encoding), *encoding)


def grouped(m, x):
    encoding = m.scales.view(16, 1), torch.zeros(16, 1), -128, 127, torch.int8, 4
    codes = decomposed.quantize_per_channel_group(x.view(16, 4), *encoding)
    return decomposed.dequantize_per_channel_group(codes, *encoding, torch.float32)


KEPT_WHOLE = {
    aten.adaptive_avg_pool2d.default: lambda m, x: F.adaptive_avg_pool2d(x, 2),
    aten.channel_shuffle.default: lambda m, x: F.channel_shuffle(x, 2),
    aten.col2im.default: lambda m, x: F.fold(x.view(1, 16, 4), (4, 4), 2, stride=2),
    aten.elu.default: lambda m, x: F.elu(x),
    aten.floor_divide.default: lambda m, x: x + torch.floor_divide(x[..., :1] * 0.1 + 1.5, m.scales[:4] * 100),
    aten.hardsigmoid.default: lambda m, x: F.hardsigmoid(x),
    aten.hardswish.default: lambda m, x: F.hardswish(x),
    aten.im2col.default: lambda m, x: F.unfold(x, 2, stride=2),
    aten.instance_norm.default: lambda m, x: F.instance_norm(x, weight=m.gain, bias=m.gain),
    aten.leaky_relu.default: lambda m, x: F.leaky_relu(x, 0.3),
    aten.linear.default: lambda m, x: m.fc(x),
    aten.matmul.default: lambda m, x: x @ x,
    aten.pixel_shuffle.default: lambda m, x: F.pixel_shuffle(x, 2),
    aten.pixel_unshuffle.default: lambda m, x: F.pixel_unshuffle(x, 2),
    aten.prelu.default: lambda m, x: F.prelu(x, m.gain),
    aten.reflection_pad1d.default: lambda m, x: F.pad(x[0], (1, 2), "reflect"),
    aten.reflection_pad2d.default: lambda m, x: F.pad(x, (1, 2, 2, 1), "reflect"),
    aten.rms_norm.default: lambda m, x: F.rms_norm(x, (4,), m.gain, 1e-6),
    aten._safe_softmax.default: lambda m, x: aten._safe_softmax(x, -1),
    aten.scatter.src: lambda m, x: x.scatter(3, m.index, x[..., 1:3]),
    aten.scatter_add.default: lambda m, x: x.scatter_add(3, m.index, x[..., 1:3]),
    aten.scatter_reduce.two: lambda m, x: x.scatter_reduce(3, m.index, x[..., 1:3], "amax"),
    aten.stack.default: lambda m, x: torch.stack([x, x.relu()], 1),
    aten.stft.default: lambda m, x: torch.stft(x.view(64), 16, window=m.window, center=False, return_complex=False),
    aten.upsample_bicubic2d.vec: lambda m, x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    aten.unbind.int: lambda m, x: x.unbind(1)[2],
    torchao.quantize_affine.default: affine,
    torchao.dequantize_affine.default: affine,
    decomposed.quantize_per_channel_group.default: grouped,
    decomposed.dequantize_per_channel_group.default: grouped,
}


@pytest.mark.one_in(3)
@pytest.mark.filterwarnings("ignore:skip_node_op_set", "ignore:stft with return_complex")
@pytest.mark.parametrize("mode", ["fp16", pytest.param("8a8w", marks=pytest.mark.slow)])
@pytest.mark.parametrize("op", get_skip_decomp_table(), ids=str)
def test_every_kept_whole_op_runs_when_skipped(op, mode):
    parts = {"fc": nn.Linear(4, 4), "gain": param(4), "scales": torch.full((16,), 0.008), "window": torch.rand(16)}
    net = Net(lambda m, x: KEPT_WHOLE[op](m, x.tanh()).neg(), index=INDEX, **parts)
    edge = check(net, (torch.randn(1, 4, 4, 4),), mode, skip_node_op_set={op}, whole=False)
    assert delegates(edge) and str(op) not in delegated_ops(edge)


def rms(x, gain):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain


def pixel_unshuffle(x):
    return x.view(1, 4, 2, 2, 2, 2).permute(0, 1, 3, 5, 2, 4).reshape(1, 16, 2, 2)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "f",
    [
        pytest.param(lambda m, x: rms(x.bfloat16(), m.gain.bfloat16()).float(), id="recomposed_rms_norm_bf16"),
        pytest.param(lambda m, x: pixel_unshuffle(x.bfloat16()).float(), id="recomposed_pixel_unshuffle_bf16"),
        pytest.param(lambda m, x: F.leaky_relu(x.bfloat16(), 0.3).float(), id="recomposed_prelu_bf16"),
        pytest.param(lambda m, x: x.view((2,) * 6) @ x.view((2,) * 6), id="matmul_rank6"),
        pytest.param(lambda m, x: (x > 0).int()[0, 0] @ (x < 0).int()[0, 1], id="matmul_int32"),
        pytest.param(lambda m, x: F.adaptive_avg_pool2d(x, 3), id="uneven_pooling"),
        pytest.param(lambda m, x: F.rms_norm(x, (4, 4), eps=1e-6), id="rms_norm_of_two_dims"),
    ],
)
def test_what_qnn_refuses_runs_on_the_cpu(f):
    check(Net(f, gain=param(4)), (torch.randn(1, 4, 4, 4),), tolerance=0.03, whole=False)


def test_a_skip_can_cut_off_a_constant_linear():
    net = Net(lambda m, x: (m.fc(m.c) + x).relu(), fc=nn.Linear(8, 8), c=param(2, 8))
    with etnpu.installed(fold_constants=False):
        edge = check(net, (torch.rand(2, 8),), skip_node_op_set={"aten.add.Tensor"}, whole=False)
    assert "aten.addmm.default" in cpu_ops(edge)


def test_other_nodes_keep_their_names_and_the_parts_inherit_handle_and_source(monkeypatch):
    net = Net(lambda m, x: m.fc(x).t().tanh(), fc=nn.Linear(8, 3))
    monkeypatch.setattr("etnpu.exir.entry.entry_points.repair", lambda *_, **__: None)
    edge = lower(net, (torch.rand(2, 8),), skip_node_op_set={aten.linear, aten.permute})
    before = {node: node.name for node in edge.exported_program().graph.nodes}
    linear, transpose = cpu_nodes(edge)
    repair.repair(edge.exported_program(), {aten.linear.default}, exir.EdgeCompileConfig())

    parts = [node for node in cpu_nodes(edge) if node is not transpose]
    assert [node.target.__name__ for node in parts] == ["aten.permute_copy.default", "aten.addmm.default"]
    assert {(n.meta["debug_handle"], source_line(n)) for n in parts} == {
        (linear.meta["debug_handle"], source_line(linear))
    }
    assert all(node.name == name for node, name in before.items())


def test_identical_leftovers_are_traced_once(monkeypatch):
    traced, trace = [], repair._trace
    monkeypatch.setattr(repair, "_trace", lambda *args: traced.append(args) or trace(*args))
    net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)), nn.Linear(8, 4), nn.Tanh())
    check(net, (torch.randn(2, 8),), **SKIP_LINEAR, whole=False)
    assert len(traced) == 2


def test_dynamic_shapes():
    net = nn.Sequential(nn.Linear(8, 8), nn.Hardswish(), nn.Linear(8, 4))
    more = [(torch.randn(2, 3, 8),), (torch.randn(7, 3, 8),)]
    check(
        net, (torch.randn(4, 3, 8),), dynamic_shapes=({0: torch.export.Dim("n", max=8)},), more_inputs=more, whole=False
    )


@pytest.mark.slow
def test_control_flow():
    def f(m, x, index):
        branches = (
            lambda x: m.fc(x).scatter_reduce(1, index, x, "amin"),
            lambda x: m.fc(x).gather(1, x.argmax(1)[index % 2]),
        )
        return torch.cond(x.sum() > 0, *branches, (x.tanh(),)).neg()

    x, index = torch.rand(2, 4), torch.randint(4, (2, 4))
    check(Net(f, fc=nn.Linear(4, 4)), (x, index), more_inputs=[(-x, index)], whole=False)


@torch.no_grad()
def test_methods_with_different_numbers_of_partitions():
    x = torch.randn(2, 8)
    nets = {
        "one": nn.Sequential(nn.Linear(8, 8), nn.Tanh()),
        "two": nn.Sequential(nn.Tanh(), nn.Linear(8, 8), nn.ELU()),
    }
    programs = {name: torch.export.export(net, (x,)) for name, net in nets.items()}
    partitioners = {name: [QnnPartitioner(specs(), **SKIP_LINEAR)] for name in nets}
    edge = exir.to_edge_transform_and_lower(programs, partitioner=partitioners)
    assert [len(delegates(edge, name)) for name in nets] == [1, 2]
    for name, net in nets.items():
        assert_matches(run(edge, (x,), method=name)[0], [net(x)], 0.01)


def test_random_like_ops_run_on_the_cpu():
    x = torch.zeros(40, 50)
    edge = lower(Fn(lambda x: (torch.rand_like(x) + x, torch.randn_like(x) + x)), (x,))
    moments = [float(moment) for drawn in run(edge, (x,))[0] for moment in torch.var_mean(drawn)]
    assert moments == pytest.approx([1 / 12, 0.5, 1, 0], abs=0.2)


def test_an_op_with_no_way_to_run_is_named_while_lowering():
    with pytest.raises(repair.NoKernelError, match=r"(?s)aten\.linalg_eig.*toy\.py:\d+.*preserve_ops"):
        lower(Fn(lambda x: torch.linalg.eig(x.tanh())[0]), (torch.randn(3, 3),))
