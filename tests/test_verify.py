import copy
import dataclasses
import math

import pytest
import torch
import tosa_serializer
from executorch import exir
from executorch.backends.arm.operators.op_tosa_sub import SubVisitor
from executorch.backends.qualcomm.builders import qnn_constants
from executorch.backends.qualcomm.builders.node_visitor_manager import _node_visitor_dict as builders
from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn
from executorch.exir.dialects._ops import ops as exir_ops
from hypothesis import given, settings, strategies as st
from torch import nn

import etnpu
from etnpu import _graphs as graphs
from etnpu._judge.error import relative_error
from etnpu._simulation import record, simulate
from etnpu._verify import backend_fault
from etnpu.backends.arm.tests import harness as arm
from etnpu.backends.qualcomm.tests import harness as htp
from etnpu.exir.graph.out_variants import without_out_variants
from etnpu.exir.tests.toy import Fn, Net

pytestmark = pytest.mark.usefixtures("installed")


class Squash(nn.Module):
    def forward(self, x):
        return torch.tanh(x * 2)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
        self.squash = Squash()
        self.head = nn.Linear(64, 6, bias=False)

    def forward(self, x):
        x = self.stem(x)
        x = self.squash(x - x.mean(1, keepdim=True))
        return self.head(x.flatten(1)).tanh()


@pytest.fixture
def model():
    return Classifier().eval()


@pytest.fixture
def x():
    return (torch.randn(1, 3, 6, 6),)


@pytest.fixture
def wrong_tanh(monkeypatch):
    """QNN's tanh builder now builds a negation."""
    monkeypatch.setattr(qnn_constants.OpTanh, "op_name", qnn_constants.OpElementWiseNeg.op_name)


def cpu_only(model, *inputs, **kwargs):
    return exir.to_edge(torch.export.export(model, inputs, kwargs))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_a_sound_lowering_passes_before_and_after_serialization(model, x, mode):
    edge = htp.lower(model, x, mode, skip_node_op_set={"aten.relu.default"})
    result = etnpu.verify(edge, model, x)
    assert result and 0 < result.error < htp.TOLERANCE[mode]
    assert result.tolerance == (0.02 if mode == "fp16" else 0.1)
    assert str(result).startswith("Matches eager PyTorch on the HTP emulator")
    assert etnpu.verify(edge.to_executorch(), model, x) == result
    assert etnpu.verify(edge, model, x) == result


@pytest.mark.one_in(2)
@pytest.mark.usefixtures("wrong_tanh")
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_a_wrong_builder_is_named(model, x, mode):
    result = etnpu.verify(htp.lower(model, x, mode), model, x)
    assert not result
    assert (result.cause, result.op.op, result.op.module) == ("backend", "aten.tanh.default", "squash")
    assert result.backend_error > 0.2
    assert (result.rewrite_error if mode == "fp16" else result.quantization_error) < 0.05
    assert "return torch.tanh(x * 2)" in str(result)


@pytest.mark.slow
@pytest.mark.usefixtures("wrong_tanh")
def test_the_fault_is_found_in_a_later_delegate_and_stretch_and_its_id_can_be_skipped(model, x, monkeypatch):
    monkeypatch.setattr(backend_fault, "_OPS_IN_A_STRETCH", 2)
    skipped = {"aten_relu_default", "aten_tanh_default_1"}
    result = etnpu.verify(htp.lower(model, x, skip_node_id_set=skipped).to_executorch(), model, x)
    assert result.op.module == "squash"
    assert etnpu.verify(htp.lower(model, x, skip_node_id_set={*skipped, result.op.node_id}), model, x)


@pytest.mark.usefixtures("wrong_tanh")
def test_a_channels_last_convolution_is_not_blamed_for_a_later_fault(x):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten()).to(memory_format=torch.channels_last)
    assert etnpu.verify(htp.lower(model, x), model, x).op.op == "aten.tanh.default"


@pytest.mark.slow
def test_a_fault_that_needs_two_ops_together_is_found_by_bisection(model, x, monkeypatch):
    class WrongWhenFused(builders["aten.tanh.default"]):
        def define_node(self, node, wrappers):
            source = node.args[0]
            fused = source.op == "call_function" and len(source.users) == 1
            with monkeypatch.context() as patch:
                patch.setattr(qnn_constants.OpTanh, "op_name", "ElementWiseNeg" if fused else "Tanh")
                return super().define_node(node, wrappers)

    monkeypatch.setitem(builders, "aten.tanh.default", WrongWhenFused)
    result = etnpu.verify(htp.lower(model, x), model, x)
    assert (result.cause, result.op.op, result.op.module) == ("backend", "aten.tanh.default", "squash")
    assert "right alone" in str(result)


def test_a_delegate_that_compiles_rightly_the_second_time_is_named_whole(model, x, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(qnn_constants.OpTanh, "op_name", "ElementWiseNeg")
        edge = htp.lower(nn.Tanh(), x)
    result = etnpu.verify(edge, nn.Tanh(), x)
    assert (result.cause, result.op) == ("backend", None)
    assert "lowered_module_0 is wrong" in str(result)


def test_quantization_error_is_not_blamed_on_the_backend():
    def forward(self, x):
        x = self.first(x).relu()
        raised = x + self.outlier  # One large element leaves no codes for the others.
        return self.last(raised[:, 1:])

    outlier = torch.tensor([1000.0] + [0.0] * 7)
    model = Net(forward, first=nn.Linear(8, 8), last=nn.Linear(7, 4, bias=False), outlier=outlier).eval()
    x = (torch.randn(2, 8),)
    quantized = htp.quantize(model, x, "8a8w")
    edge = to_edge_transform_and_lower_to_qnn(torch.export.export(quantized, x), None, htp.specs("8a8w"))
    for result in (etnpu.verify(edge, model, x), etnpu.verify(edge, model, x, quantized=quantized)):
        assert (result.cause, result.op.op) == ("quantization", "aten.slice_copy.Tensor")
        assert result.quantization_error > 0.5 > 0.1 > result.backend_error
    assert result.rewrite_error < 0.01


def test_a_wrong_rewrite_is_named_although_a_fusion_comes_before_it(x):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), Squash(), nn.Conv2d(4, 2, 1)).eval()
    model[1].running_var.fill_(4)
    program = torch.export.export(copy.deepcopy(model), x)
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        node.target = torch.ops.aten.neg.default
    program.graph_module.recompile()
    result = etnpu.verify(to_edge_transform_and_lower_to_qnn(program, None, htp.specs()), model, x)
    assert (result.cause, result.op.op, result.op.module) == ("rewrite", "aten.neg.default", "3")
    assert result.backend_error < 0.01 and result.quantization_error is None


def test_a_wrong_cpu_kernel_is_named(monkeypatch):
    monkeypatch.setattr(exir_ops.edge.aten.sin.default, "_out_variant", torch.ops.aten.cos.out, raising=False)
    model, x = Fn(lambda x: (x.view(2, 2).max(1).values + torch.arange(2)).sin().abs()), torch.randn(4)
    result = etnpu.verify(cpu_only(model, x), model, (x,))
    assert (result.cause, result.op.node_id) == ("backend", "aten_sin_default")
    assert "CPU kernel" in str(result)


def test_a_serialized_program_is_simulated_as_the_edge_program_was():
    model, x = Fn(lambda x: (x.view(2, 2).max(1).values + torch.full((2,), 3, dtype=torch.int8)).sum()), torch.randn(4)
    edge = cpu_only(model, x)
    ops = [node.target for node in edge.exported_program().graph.nodes]
    restored = without_out_variants(edge.to_executorch().exported_program())
    assert [node.target for node in restored.graph.nodes] == ops
    assert simulate(restored, [x]) == [model(x)]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["tosa-fp", "u85"])
def test_arm_runs_on_the_reference_model_and_a_wrong_visitor_is_named(mode, monkeypatch):
    model, x = Fn(lambda x, y: (x.abs() - y).tanh()), (torch.randn(2, 4), torch.randn(2, 4))
    result = etnpu.verify(arm.lower(model, x, mode).to_executorch(), model, x)
    assert result and result.runner == "the TOSA reference model"

    adding = dataclasses.replace(SubVisitor.get_config(), tosa_op=tosa_serializer.Op.ADD, attr_method="AddAttribute")
    monkeypatch.setattr(SubVisitor, "get_config", classmethod(lambda cls: adding))
    result = etnpu.verify(arm.lower(model, x, mode), model, x)
    assert (result.cause, result.op.op) == ("backend", "aten.sub.Tensor")


def test_arm_takes_channels_last_inputs(x):
    model, x = nn.Conv2d(3, 4, 3), (x[0].to(memory_format=torch.channels_last),)
    assert etnpu.verify(arm.lower(model, x), model, x).error < 1e-5


def test_keyword_and_constant_inputs_and_nested_outputs():
    class Model(nn.Module):
        def forward(self, x, n, *, bias, gain):
            return {"y": x.t() * gain - bias, "rest": [x.argmax(), x + n]}

    x, bias, gain = torch.randn(3, 2), torch.randn(3), torch.randn(3)
    edge = cpu_only(Model(), x, 2, gain=gain, bias=bias)
    assert etnpu.verify(edge, Model(), (torch.randn(2, 3).t(), 2), {"bias": bias, "gain": gain})


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
def test_the_model_and_inputs_are_left_as_they_were():
    def forward(self, x):
        self.total.add_(x.mul_(2))
        return self.total + 1

    model, x = Net(forward, total=torch.zeros(3)), torch.ones(3)
    edge = cpu_only(model, x.clone())
    assert etnpu.verify(edge, model, (x,))
    assert (model.total.tolist(), x.tolist()) == ([0] * 3, [1] * 3)


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
def test_a_buffer_that_loses_its_first_value_gets_a_hint():
    model, x = Net(lambda self, x: self.total.add_(x) * 2, total=torch.full((3,), 5.0)), torch.ones(3)
    result = etnpu.verify(cpu_only(model, x).to_executorch(), model, (x,))
    assert not result and "InitializedMutableBufferPass" in str(result)


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
def test_state_that_never_updates_fails_in_the_second_call():
    x = torch.randn(3)
    frozen = Net(lambda self, x: self.total + x, total=torch.zeros(3))
    model = Net(lambda self, x: self.total.add_(x) * 1, total=torch.zeros(3))
    result = etnpu.verify(cpu_only(frozen, x), model, (x,))
    assert not result and result.call == 1 and "may not update its state" in str(result)


def test_every_sample_is_checked_and_a_lone_constant_one_gets_a_warning():
    edge, x = cpu_only(nn.ReLU(), torch.ones(3)), torch.ones(3)
    with pytest.warns(UserWarning, match="same value in every element"):
        assert etnpu.verify(edge, nn.Identity(), (x,))
    assert etnpu.verify(edge, nn.Identity(), (x,), samples=[x * 2, -x]).call == 2


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "decide",
    [lambda y: y.argmax(-1), lambda y: y.topk(2).indices.t().int(), lambda y: y.max(1, True)[1], lambda y: y > 1.0005],
)
def test_a_decision_is_judged_by_the_values_behind_it(decide):
    x, model = torch.tensor([[1.0, 1.001, 0.0], [0.0, 0.5, 2.0]]), Fn(decide)

    def with_error(*offsets):
        return etnpu.verify(cpu_only(Fn(lambda x: decide(x + torch.tensor(offsets))), x), model, (x,))

    assert 0 < with_error(0.002, 0.0, 0.0).error < 0.001
    assert not with_error(0.0, 0.0, 3.0)


def test_logits_get_sqnr_and_top1_agreement():
    model, x = nn.Linear(2, 2, bias=False).requires_grad_(False), torch.tensor([[1.0, 0.95], [0.0, 1.0]])
    model.weight.copy_(torch.tensor([[1.0, 0.0], [0.0, 1.1]]))
    edge = cpu_only(copy.deepcopy(model), x)
    model.weight.copy_(torch.eye(2))
    result = etnpu.verify(edge, model, (x,), tolerance=0.2)
    assert result.top1 == 0.5 and result.sqnr == pytest.approx(10 * math.log10(2.9025 / 0.019025))


def test_an_8_bit_sigmoid_near_zero_is_right():
    model, x = Fn(lambda x: (x - 7).sigmoid()), (torch.randn(4, 8) / 2,)
    assert etnpu.verify(htp.lower(model, x, "8a8w"), model, x)


def test_a_16_bit_embedding_on_arm_is_not_blamed():
    model, ids = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 8)).eval(), torch.randint(16, (1, 6))
    with pytest.raises(etnpu.CheckError) as raised:
        etnpu.lower(model, ids, soc="ethos-u85-256", quantize="16a8w", calibration=[ids], tolerance=1e-6)
    assert raised.value.verification.cause == "quantization" and raised.value.verification.backend_error < 0.01


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"edge": b"pte"}, TypeError, "not a bytes"),
        ({"model": None}, TypeError, "model must be"),
        ({"model": Fn(lambda x: (x, x))}, ValueError, "returns 2 values"),
        ({"args": torch.ones(2)}, TypeError, r"such as \(x,\)"),
        ({"args": (torch.ones(3),)}, ValueError, r"must be float32\[2\], and got float32\[3\]"),
        ({"args": (torch.ones(2).double(),)}, ValueError, r"got float64\[2\]"),
        ({"args": ()}, ValueError, "takes 1 input "),
        ({"kwargs": {"mask": None}}, ValueError, "keyword arguments"),
        ({"method": "decode"}, ValueError, "It has: forward"),
        ({"tolerance": math.nan}, ValueError, "tolerance must be"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"edge": cpu_only(nn.ReLU(), torch.ones(2)), "model": nn.ReLU(), "args": (torch.ones(2),)}
    with pytest.raises(error, match=message):
        etnpu.verify(**arguments | change)


@pytest.mark.parametrize(
    ("got", "wanted", "error"),
    [
        ([1.0, -3.0], [1.0, -4.0], 0.25),
        ([math.nan, 1.0], [1.0, 1.0], math.inf),
        ([1.0, 1.0], [math.nan, 1.0], math.inf),
        ([math.nan, 1.0], [math.nan, 2.0], 0.5),
        ([-65504.0, 1.0], [-math.inf, 2.0], 0.5),
        ([65504.0, 2.0], [-math.inf, 2.0], math.inf),
        ([65504.0], [131008.0], 0.5),
        ([[1.0]], [1.0], math.inf),
        ([1000, 5], [1001, 5], 1.0),
        ([True], [True], 0.0),
        ([], [], 0.0),
    ],
)
def test_relative_error(got, wanted, error):
    assert relative_error(torch.tensor(got), torch.tensor(wanted)) == error


@pytest.fixture(scope="module")
def branching():
    def forward(self, x, y):
        a, b = self.linear(x).chunk(2, 1)
        c = (a * y).sin() + self.offset
        return torch.maximum(c, b.cos()) - a, c.sum(1)

    inputs = torch.randn(2, 4), torch.randn(2, 2)
    program = cpu_only(Net(forward, linear=nn.Linear(4, 4), offset=torch.randn(2)), *inputs).exported_program()
    return program, record(program, inputs)


@settings(max_examples=40)
@given(st.data())
def test_any_extracted_part_computes_what_the_whole_does(branching, data):
    program, values = branching
    computed = [node for node in values if node.op == "call_function"]
    outputs = data.draw(st.lists(st.sampled_from(computed), min_size=1, unique=True))
    cuts = data.draw(st.sets(st.sampled_from(computed))) - set(outputs)
    part, sources = graphs.part_for(program, outputs, cuts | set(graphs.runtime_inputs(program)))
    torch.testing.assert_close(simulate(part, [values[node] for node in sources]), [values[node] for node in outputs])
    assert not {node.name for node in cuts} & {node.name for node in part.graph.nodes if node.op != "placeholder"}
