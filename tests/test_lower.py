"""`etnpu.lower`: what it takes, and what it leaves alone."""

import collections
import copy
import json
import logging
import os
import warnings

import pytest
import torch
from executorch.backends.qualcomm.builders.node_visitor_manager import _node_visitor_dict as builders
from executorch.exir.program import _program
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import etnpu
from etnpu._lower import pipeline
from etnpu.exir.backend.runtime import LoadedPte
from etnpu.exir.tests.toy import Fn, Net

SOC = "SM8650"


def process_state():
    root = logging.getLogger()
    return (
        _program.lift_constant_tensor_pass,
        dict(os.environ),
        torch.get_rng_state().tolist(),
        (torch.is_grad_enabled(), torch.get_num_threads(), torch.backends.mkldnn.enabled),
        (root.level, list(root.handlers), root.manager.disable, list(warnings.filters)),
    )


def test_one_quiet_call_gives_a_right_file_and_changes_nothing_else(tmp_path, capfd, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval()
    model[1].running_var.fill_(4)
    images = torch.randn(7, 3, 6, 6)
    loader = DataLoader(TensorDataset(images, torch.arange(7)), batch_size=3, generator=torch.Generator())
    compiles, compile_programs = [], pipeline.compile_programs
    monkeypatch.setattr(pipeline, "compile_programs", lambda *a, **k: compiles.append(a) or compile_programs(*a, **k))
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    weights, before = copy.deepcopy(model.state_dict()), process_state()
    capfd.readouterr()

    result = etnpu.lower(model, (images[:2].clone(),), soc="sm8650", quantize="8a8w", calibration=loader)

    assert capfd.readouterr() == ("", "") and process_state() == before and len(compiles) == 1
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert result.report.fully_delegated and result.verification.calls == 5 and result.verification.sqnr > 30
    assert str(result).startswith("SM8650, 8a8w: 1 delegate") and "Compiled with QNN 2.51" in str(result)
    result.save(tmp_path / "model.pte")
    (got,) = LoadedPte((tmp_path / "model.pte").read_bytes()).run(result.edge.exported_program(), [images[2:4]])
    torch.testing.assert_close(got, model(images[2:4]), atol=0.03, rtol=0)
    result.report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["delegates"][0]["qnn_version"] == "2.51.0"
    assert result.edge.to_executorch().buffer


def test_a_mapping_of_tensors_is_keyword_arguments_and_a_failed_export_is_tried_strictly():
    class Model(nn.Module):
        def forward(self, x, gain):
            return torch.from_numpy(x.numpy() + 1) * gain

    inputs = collections.UserDict(gain=torch.randn(2, 4), x=torch.randn(2, 4))
    with pytest.raises(RuntimeError, match="numpy"):
        torch.export.export(Model(), (), dict(inputs))
    assert etnpu.lower(Model(), inputs, soc=SOC).verification.error < 0.01


def test_methods_are_checked_in_order_on_shared_state():
    model = Net(lambda self, x: self.total.add_(x.sum(0)) * 2, total=torch.ones(4))
    result = etnpu.lower(model, {"many": (torch.randn(3, 4),), "one": (torch.randn(1, 4),)}, soc=SOC)
    assert result.verification.calls == 3 and result.edge.methods == {"many", "one"}
    assert model.total.tolist() == [1] * 4


def test_vela_gets_the_memory_that_was_named():
    x = torch.randn(2, 4)
    options = {"quantize": "8a8w", "calibration": [x], "memory_mode": "shared_sram", "verify": False}
    result = etnpu.lower(nn.Linear(4, 4), x, soc="ethos-u85-256", **options)
    assert str(result).startswith("ethos-u85-256 (Ethos_U85_SYS_DRAM_Mid, Shared_Sram), 8a8w: 1 delegate")
    specs = result.edge.exported_program().graph_module.lowered_module_0.compile_specs
    assert any(b"--memory-mode=Shared_Sram" in spec.value for spec in specs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": "model.pt2"}, TypeError, "not a str"),
        ({"inputs": None}, TypeError, "needs example inputs"),
        ({"inputs": 3}, TypeError, r"such as \(x,\)"),
        ({"model": Fn(lambda x: x if x.sum() > 0 else -x)}, etnpu.InputError, "cannot export the model"),
        ({"quantise": "8a8w"}, TypeError, "Did you mean quantize"),
        ({"verify": "no"}, etnpu.InputError, "True or False"),
        ({"max_checked_samples": 0}, etnpu.InputError, "from 1 up"),
        ({"evaluation": 5}, etnpu.InputError, "iterable of samples or a path"),
        ({"evaluation": iter(())}, etnpu.InputError, "holds no samples"),
        ({"memory_mode": "Shared_Sram"}, etnpu.InputError, "is for an Ethos-U"),
        ({"soc": "ethos-u55-128", "system_config": "fast"}, etnpu.InputError, "It has: Ethos_U55"),
        ({"soc": "ethos-u55-128", "vela_config": "absent.ini"}, etnpu.InputError, "No such file"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        etnpu.lower(**{"model": nn.ReLU(), "inputs": (torch.randn(2),), "soc": SOC} | change)


def test_a_custom_op_is_built_by_the_builder_that_the_caller_registered(monkeypatch):
    squash = torch.library.custom_op("etnpu_test::squash", torch.tanh, mutates_args=(), schema="(Tensor x) -> Tensor")
    squash.register_fake(torch.empty_like)
    monkeypatch.setitem(builders, "etnpu_test.squash.default", builders["aten.tanh.default"])
    result = etnpu.lower(Fn(lambda x: squash(x * 2)), torch.randn(2, 4), soc=SOC)
    assert result.report.fully_delegated and result.report.delegates[0].ops[-1].op == "etnpu_test.squash.default"
