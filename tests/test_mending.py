"""`etnpu.lower` with faults planted in builders, rewrites, compilers and the emulator."""

import functools
import runpy
import signal

import pytest
import torch
from executorch.backends.qualcomm.builders import qnn_constants
from executorch.backends.qualcomm.builders.node_visitor_manager import _node_visitor_dict as builders
from executorch.backends.qualcomm.qnn_preprocess import QnnBackend
from torch import nn

import etnpu
from etnpu.backends.qualcomm._passes.ops import RULES
from etnpu.exir.backend import faults
from etnpu.exir.backend.runtime import LoadedPte
from etnpu.exir.tests.toy import Fn, Net

SOC = "SM8650"


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).eval()


@pytest.fixture
def x():
    return torch.randn(4, 8)


@pytest.fixture
def wrong_tanh(monkeypatch):
    monkeypatch.setattr(qnn_constants.OpTanh, "op_name", qnn_constants.OpElementWiseNeg.op_name)


def die():
    signal.raise_signal(signal.SIGSEGV)


def has_tanh(program):
    return any("tanh" in node.name and node.op == "call_function" for node in program.graph.nodes)


def check_mended(result, model, x, ops, cause="wrong_result"):
    wrong = [op.op for op in result.report.cpu_ops if op.cause == cause]
    assert wrong == ops and result.report.delegates
    (got,) = LoadedPte(result.buffer).run(result.edge.exported_program(), [x])
    torch.testing.assert_close(got, model(x), atol=0.02, rtol=0)


@pytest.mark.one_in(2)
@pytest.mark.usefixtures("wrong_tanh")
@pytest.mark.filterwarnings("ignore:.*lowers the op at fault alone")
@pytest.mark.parametrize("quantize", [None, "8a8w"])
def test_all_wrong_calls_go_to_the_cpu_in_one_round_and_a_script_reproduces_one(model, x, quantize, tmp_path):
    with pytest.warns(UserWarning, match="aten_tanh_default.*now runs on the CPU, with 1 more such call"):
        result = etnpu.lower(model, x, soc=SOC, quantize=quantize, calibration=[x], reproductions=tmp_path)
    check_mended(result, model, x, ["aten.tanh.default"] * 2)
    assert len(result.mended) == 1
    with pytest.raises(etnpu.CheckError, match="First op that diverges: aten_tanh_default"):
        runpy.run_path(str(tmp_path / "aten_tanh_default.py"))


@pytest.mark.filterwarnings("ignore:.*lowers the op at fault alone")
def test_a_reproduction_holds_no_weight(monkeypatch, tmp_path, x):
    monkeypatch.setitem(builders, "aten.mul.Tensor", builders["aten.add.Tensor"])
    model = Net(lambda self, x: x * self.secret, secret=torch.randn(4, 8))
    with pytest.raises(etnpu.CheckError):
        etnpu.lower(model, x, soc=SOC, mend=False, reproductions=tmp_path)
    script = (tmp_path / "aten_mul_tensor.py").read_text()
    assert "torch.ops.aten.mul.Tensor(x0, self.w0)" in script
    assert not any(f"{value:.6f}"[:-3] in script for value in model.secret.abs().flatten().tolist())


def plant_in_the_compiler(monkeypatch, fault):
    stock = QnnBackend._get_compile_func

    def compile_graphs(manager, names, graphs):
        has_it = any(op.GetOpConfig()["typeName"] == "Tanh" for ops in graphs for op in ops)
        return fault() if has_it else stock(manager)(names, graphs)

    monkeypatch.setattr(QnnBackend, "_get_compile_func", staticmethod(lambda m: functools.partial(compile_graphs, m)))


def plant(monkeypatch, place, fault):
    run = LoadedPte.run

    class Fatal(builders["aten.tanh.default"]):
        def define_node(self, *_):
            fault()

    def fatal_run(self, program, *args):
        delegated = [each.original_module for each in program.graph_module.children()] or [program]
        return fault() if any(map(has_tanh, delegated)) else run(self, program, *args)

    if place == "check":
        monkeypatch.setitem(builders, "aten.tanh.default", Fatal)
    elif place == "compiler":
        plant_in_the_compiler(monkeypatch, fault)
    else:
        monkeypatch.setattr(LoadedPte, "run", fatal_run)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("place", "options"),
    [("check", {"verify": False}), ("compiler", {"verify": False, "estimate": True}), ("emulator", {})],
)
def test_an_op_that_kills_its_process_goes_to_the_cpu(model, x, monkeypatch, place, options):
    plant(monkeypatch, place, die)
    with pytest.warns(UserWarning, match="crashe.*Segmentation fault"):
        result = etnpu.lower(model, x, soc=SOC, **options)
    check_mended(result, model, x, ["aten.tanh.default"] * 2, "crash")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:HTP failed", "ignore:.*lowers the op at fault alone")
def test_a_script_reproduces_a_crash_of_the_compiler(model, x, monkeypatch, tmp_path):
    plant(monkeypatch, "compiler", die)
    assert "aten_tanh_default" in etnpu.lower(model, x, soc=SOC, reproductions=tmp_path).mended[0]
    with pytest.raises(etnpu.CheckError, match="Crashes the backend"):
        runpy.run_path(str(tmp_path / "aten_tanh_default.py"))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("place", ["check", "compiler", "emulator"])
def test_lack_of_memory_is_no_ops_fault(model, x, monkeypatch, place):
    plant(monkeypatch, place, lambda: signal.raise_signal(signal.SIGKILL))
    with pytest.raises(MemoryError):
        etnpu.lower(model, x, soc=SOC)


@pytest.mark.slow
def test_an_op_that_crashes_vela_goes_to_the_cpu(model, x, monkeypatch):
    from executorch.backends.arm.ethosu import backend

    compile_tosa = backend.vela_compile
    monkeypatch.setattr(backend, "vela_compile", lambda t, *a, **k: die() if b"tanh" in t else compile_tosa(t, *a, **k))
    with pytest.warns(UserWarning, match="tanh.*crashed"):
        result = etnpu.lower(model, x, soc="ethos-u85-256", quantize="8a8w", calibration=[x], verify=False)
    assert [op.op for op in result.report.cpu_ops if op.cause == "crash"] == ["aten.tanh.default"] * 2


def test_a_wrong_rewrite_is_turned_off_for_its_nodes(monkeypatch, x):
    rule = RULES.rules["erf"]
    fix = rule.fix
    monkeypatch.setitem(vars(rule), "fix", lambda op, build: build(torch.ops.aten.neg.default, fix(op, build)))
    model = Fn(lambda x: ((x / 4).erf().relu() + 0.5).erf() * 2)
    with pytest.warns(UserWarning, match=f"bug in etnpu.*{rule.name}, now turned off for it, with 1 more"):
        result = etnpu.lower(model, x, soc=SOC)
    (got,) = LoadedPte(result.buffer).run(result.edge.exported_program(), [x])
    torch.testing.assert_close(got, model(x), atol=0.02, rtol=0)


def test_quantization_error_is_not_mended(x):
    with pytest.raises(etnpu.CheckError, match="comes from quantization") as raised:
        etnpu.lower(nn.Linear(8, 8), x, soc=SOC, quantize="16a8w", calibration=[x / 100], evaluation=[x])
    assert raised.value.report.fully_delegated and "16-bit" not in str(raised.value)


@pytest.mark.filterwarnings("ignore:On SM8650")
def test_the_rounds_are_bounded(monkeypatch, x):
    monkeypatch.setattr(faults, "MAX_ROUNDS", 2)
    for op in ("tanh", "sin"):
        monkeypatch.setitem(builders, f"aten.{op}.default", builders["aten.neg.default"])
    with pytest.raises(etnpu.CheckError, match="lowered 2 times, and is still wrong"):
        etnpu.lower(Fn(lambda x: (x.tanh() * 3).sin()), x, soc=SOC)
