import math

import pytest
import torch
from executorch.backends.qualcomm.builders.node_visitor_manager import _node_visitor_dict
from executorch.backends.qualcomm.qnn_preprocess import QnnBackend

import etnpu
from etnpu.backends.qualcomm._passes.choose_layouts import ChooseLayouts
from etnpu.backends.qualcomm._passes.ops import RULES
from etnpu.backends.qualcomm.builders.op_scatter_elements import ScatterElements
from etnpu.backends.qualcomm.tests.harness import check, lower
from etnpu.exir.backend import faults, refusals
from etnpu.exir.graph.reasons import Cause, cpu_reason
from etnpu.exir.tests.toy import Fn, cpu_nodes, cpu_ops, delegates

pytestmark = pytest.mark.usefixtures("installed")


@pytest.fixture
def refuse(monkeypatch):
    """Makes compiling fail for the graphs whose op names satisfy a predicate. Returns the list of compiles."""
    compiles, build = [], QnnBackend._build_op_wrappers

    def plant(is_refused):
        def refusing(program, *args, **kwargs):
            compiles.append({n.target.__name__ for n in program.graph.nodes if n.op == "call_function"})
            if is_refused(compiles[-1]):
                raise RuntimeError("planted refusal")
            return build(program, *args, **kwargs)

        monkeypatch.setattr(QnnBackend, "_build_op_wrappers", staticmethod(refusing))
        return compiles

    return plant


def flips(x, count):
    for _ in range(count):
        x = -x.abs()
    return x


def test_a_real_refusal_is_named_with_htps_message(monkeypatch):
    """HTP's check of single ops is silenced, so that its compiler is the one to refuse."""
    monkeypatch.setattr("etnpu.backends.qualcomm.partition.support._Listener.IsNodeSupportedByBackend", lambda *_: True)
    with pytest.warns(UserWarning, match=r"(?s)HTP failed to compile node .*toy\.py:\d+.*could not create op"):
        edge = check(Fn(lambda x: x.tanh().view((2,) * 6)), (torch.randn(64),), whole=False)
    assert Cause.COMPILE_FAILED in {cpu_reason(node).cause for node in cpu_nodes(edge)}
    assert "aten.tanh.default" not in cpu_ops(edge)


def test_the_op_at_fault_is_found_by_bisection(refuse):
    compiles = refuse(lambda ops: "aten.tanh.default" in ops)
    with pytest.warns(UserWarning, match=r"aten_tanh_default.*planted refusal"):
        edge = check(Fn(lambda x: flips(flips(x, 10).tanh(), 6)), (torch.randn(8),), whole=False)
    assert (cpu_ops(edge), len(delegates(edge))) == (["aten.tanh.default"], 2)
    assert len(compiles) <= math.ceil(math.log2(33)) + 7


def test_ops_that_fail_only_together_lose_the_later_one(refuse):
    refuse(lambda ops: {"aten.tanh.default", "aten.sigmoid.default"} <= ops)
    with pytest.warns(UserWarning, match="aten_sigmoid_default"):
        edge = check(Fn(lambda x: x.tanh().neg().sigmoid().neg()), (torch.randn(8),), whole=False)
    assert cpu_ops(edge) == ["aten.sigmoid.default"]


def test_a_compiler_that_refuses_everything_costs_a_bounded_number_of_compiles(refuse, monkeypatch):
    for module in (faults, refusals):
        monkeypatch.setattr(module, "MAX_FAULTS", 2)
    compiles = refuse(lambda ops: True)
    with pytest.warns(UserWarning, match="planted refusal"):
        edge = check(
            Fn(lambda x: x.tanh().neg().sigmoid().exp().sqrt().sin().cos().relu()), (torch.randn(8),), whole=False
        )
    assert not delegates(edge)
    assert len(compiles) <= 12


def test_a_builder_that_raises_means_unsupported(monkeypatch):
    monkeypatch.setattr(_node_visitor_dict["aten.tanh.default"], "define_node", lambda *_: 1 / 0)
    (tanh,) = cpu_nodes(check(Fn(lambda x: x.neg().tanh()), (torch.randn(8),), whole=False))
    assert cpu_reason(tanh).cause == Cause.REJECTED and "ZeroDivisionError" in cpu_reason(tanh).detail


@pytest.mark.parametrize("place", [(ChooseLayouts, "call"), (ScatterElements, "_operands_are_encoded_like")])
def test_a_bug_in_etnpu_raises(monkeypatch, place):
    monkeypatch.setattr(*place, lambda *_: misspelled)  # noqa: F821
    with pytest.raises(NameError, match="misspelled"):
        lower(Fn(lambda x, i: x.scatter(0, i, 2.0)), (torch.randn(8), torch.tensor([1])))


def test_an_op_that_kills_the_compiler_is_left_on_the_cpu():
    example = RULES.rules["paired_slices"].samples[0].example()
    with (
        etnpu.installed(disabled_rules=["paired_slices"]),
        pytest.warns(UserWarning, match=r"(?s)\.py:\d+.*compiler crashed"),
    ):
        edge = check(*example, whole=False)
    assert [cpu_reason(node).cause for node in cpu_nodes(edge)] == [Cause.CRASH]
