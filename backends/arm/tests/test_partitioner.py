"""Whole lowerings, run on the TOSA reference model or compiled with Vela. cumprod is the op that Arm lacks."""

import pytest
import torch
from executorch import exir
from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.backends.arm.vgf import VgfCompileSpec, VgfPartitioner
from torch import nn
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from etnpu.backends.arm.tests import harness
from etnpu.backends.arm.tests.harness import check, cpu_compute_ops
from etnpu.backends.arm.tosa.partitioner import TAG
from etnpu.backends.arm.tosa.prepare import prepare
from etnpu.backends.arm.utils.target import Target
from etnpu.exir.graph.reasons import Cause, Reason, cpu_reason, pin_to_cpu
from etnpu.exir.tests.toy import Fn, Net, assert_matches, cpu_nodes, delegates

pytestmark = pytest.mark.usefixtures("installed")
UNCHECKED = {"compile_config": harness.CONFIG}
CUMPROD = "aten.cumprod.default"


def crossed():
    """Stock makes two partitions of this that each wait for the other."""

    def f(m, x, y):
        x, y = m.a(x), m.b(y)
        (x0, x1), (y0, y1) = x.unbind(1), y.unbind(1)
        return (x + y0).cumprod(-1) * x1, (y + x0).cumprod(-1) * y1

    return Net(f, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), (torch.randn(1, 2, 8), torch.randn(1, 2, 8))


def attention():
    def f(m, x):
        x = m.embed(x)
        q, k, v = m.qkv(x).view(1, 10, 3, 8).unbind(2)
        return m.softmax(q @ k.transpose(1, 2) + m.position(x)) @ v

    linears = {"embed": nn.Linear(8, 8), "qkv": nn.Linear(8, 24), "position": nn.Linear(8, 10)}
    return Net(f, softmax=nn.Softmax(-1), **linears), (torch.randn(1, 10, 8),)


def lower_for(spec, module, inputs):
    return exir.to_edge_transform_and_lower(
        torch.export.export(module, inputs), partitioner=[TOSAPartitioner(spec)], **UNCHECKED
    )


def quantize_for(spec, module, inputs):
    quantizer = TOSAQuantizer(spec).set_global(get_symmetric_quantization_config())
    observed = prepare_pt2e(torch.export.export(module, inputs).module(check_guards=False), quantizer)
    observed(*inputs)
    return convert_pt2e(observed)


def assert_runs_like(module, edge, inputs, tolerance=harness.TOLERANCE["tosa-int"]):
    assert_matches(harness.run(edge, inputs)[0], tree_leaves(module(*inputs)), tolerance)


def causes(edge):
    return {node.target.__name__: cpu_reason(node).cause for node in cpu_nodes(edge)}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["tosa-int", "u85"])
def test_crossed_branches_need_two_delegates(mode):
    edge = check(*crossed(), mode)
    assert (len(delegates(edge)), cpu_compute_ops(edge)) == (2, [CUMPROD] * 2)
    assert causes(edge) == {
        CUMPROD: Cause.NO_BUILDER,
        "quantized_decomposed.quantize_per_tensor.default": Cause.BOUNDARY,
        "quantized_decomposed.dequantize_per_tensor.default": Cause.BOUNDARY,
    }


def test_an_op_with_no_cpu_kernel_is_left_for_the_users_runtime_with_a_warning():
    with pytest.warns(UserWarning, match=r"(?s)kernel of your own.*aten\.lgamma.*preserve_ops"):
        edge = check(Fn(lambda x: x.abs().lgamma()), (torch.randn(4),))
    assert cpu_compute_ops(edge) == ["aten.lgamma.default"]


def test_only_the_float_softmax_of_attention_is_on_the_cpu():
    edge = check(*attention(), "tosa-int", float_modules=["softmax"])
    assert (len(delegates(edge)), cpu_compute_ops(edge)) == (2, ["aten._softmax.default"])
    assert causes(edge)["aten._softmax.default"] == Cause.DTYPE


def test_to_backend_leaves_the_program_that_it_is_called_on():
    module, inputs = Fn(lambda x: (x + x)[0].cumprod(0) * torch.stack(x.unbind(0)).sum(0)), (torch.rand(2, 4),)
    edge = exir.to_edge(harness.export(module, inputs, "tosa-int"), **UNCHECKED)
    before = str(edge.exported_program().graph)
    assert len(prepare(edge.exported_program(), Target(harness.spec("tosa-int").tosa_spec)).graph.nodes) > len(
        edge.exported_program().graph.nodes
    )
    lowered = edge.to_backend(harness.partitioner("tosa-int"))
    assert str(edge.exported_program().graph) == before
    assert cpu_compute_ops(lowered) == [CUMPROD]
    assert_runs_like(module, lowered, inputs)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("preserve_io", [False, True])
def test_the_mixed_profile_keeps_each_op_with_its_conversions(preserve_io):
    spec = TosaCompileSpec("TOSA-1.0+INT+FP")._set_preserve_io_quantization(preserve_io)
    module, inputs = crossed()
    edge = lower_for(spec, quantize_for(spec, module, inputs), inputs)
    assert (len(delegates(edge)), cpu_compute_ops(edge)) == (2, [CUMPROD] * 2)
    assert (len(cpu_nodes(edge)) > 2) == preserve_io
    assert_runs_like(module, edge, inputs)


def test_vgf_is_partitioned_the_same_way():
    """Tagging only: compiling needs Arm's model converter."""
    program = torch.export.export(Fn(lambda x: x.abs().cumprod(0) + x.abs()), (torch.rand(4),))
    result = VgfPartitioner(VgfCompileSpec()).partition(exir.to_edge(program, **UNCHECKED).exported_program())
    nodes = [node for node in result.tagged_exported_program.graph.nodes if node.op == "call_function"]
    assert list(result.partition_tags) == ["tag0", "tag1"]
    assert [cpu_reason(node).cause for node in nodes if TAG not in node.meta] == [Cause.NO_BUILDER]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["tosa-int", "u85"])
def test_no_delegate_returns_its_input(mode):
    """The clone is seen by the partitioner. The transposes cancel only in the backend."""
    module = Fn(lambda x, y, z: (x.clone(), y.transpose(1, 2).transpose(1, 2), z + z))
    edge = check(module, tuple(torch.randn(1, 4, 4) for _ in "xyz"), mode)
    assert (len(delegates(edge)), cpu_compute_ops(edge)) == (1, ["dim_order_ops._clone_dim_order.default"])


def test_a_reshape_for_the_cpu_does_not_cost_a_delegate():
    edge = check(Fn(lambda x, y: (x.view(4, 2).cumprod(0).abs(), y.abs())), (torch.randn(8), torch.randn(8)))
    assert (len(delegates(edge)), cpu_compute_ops(edge)) == (1, ["aten.view_copy.default", CUMPROD])


def test_uint8_takes_only_its_own_ops_to_the_cpu():
    module = Fn(lambda x, codes: (x.abs(), codes.t()))
    edge = check(module, (torch.randn(4), torch.randint(256, (2, 3), dtype=torch.uint8)))
    assert (len(delegates(edge)), causes(edge)) == (1, {"aten.permute_copy.default": Cause.DTYPE})


def test_int64_indices_do_not_cross_between_delegates():
    def f(x, index):
        early, late = x.abs(), x.abs().cumprod(1)
        return early.gather(1, index.long()) + late.gather(1, index.long()), early.argmax(1).int()

    check(Fn(f), (torch.randn(2, 4), torch.randint(4, (2, 3), dtype=torch.int32)))


def test_a_pinned_op_stays_on_the_cpu_with_its_reason():
    module, inputs = Fn(lambda x: x.abs().exp().neg()), (torch.randn(4),)
    program, reason = torch.export.export(module, inputs), Reason(Cause.SKIPPED, "by the test")
    pin_to_cpu(program.graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default)[0], reason)
    edge = harness.lower_program(program, "tosa-fp")
    assert (len(delegates(edge)), [cpu_reason(node) for node in cpu_nodes(edge)]) == (2, [reason])


def test_a_cond_is_delegated_with_its_branches():
    module = Fn(lambda flag, x: torch.cond(flag, lambda x: (x.clone(), x.abs()), lambda x: (x + x, x.neg()), (x,)))
    inputs = (torch.tensor([True]), torch.randn(4))
    edge = lower_for(TosaCompileSpec("TOSA-1.0+FP+cf"), module, inputs)
    assert (len(delegates(edge)), cpu_compute_ops(edge)) == (1, [])
    assert "COND_IF" in harness.tosa_ops(edge)
