import json
import os

import pytest
import torch
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils as qnn
from torch import nn

import etnpu
from etnpu.backends.qualcomm.cost import profile
from etnpu.backends.qualcomm.cost.estimate import estimated_cycles, nearest_estimated_soc
from etnpu.exir.tests.toy import Net

pytestmark = pytest.mark.usefixtures("installed")


def lower(model, *inputs, soc="SA8255"):
    specs = qnn.generate_qnn_executorch_compiler_spec(QcomChipset[soc], qnn.generate_htp_compiler_spec(use_fp16=True))
    programs = {name: torch.export.export(each, inputs) for name, each in model.items()}
    return qnn.to_edge_transform_and_lower_to_qnn(programs, None, specs)


def linear(width=64):
    torch.manual_seed(0)
    return nn.Linear(64, width)


def binary(edge):
    return edge.exported_program().graph_module.lowered_module_0.processed_bytes


X = torch.ones(32, 64)


def test_each_method_gets_its_own_estimate_from_the_one_compile():
    with etnpu.installed(estimate=True), profile.listening() as compiles:
        edge = lower({"narrow": linear(), "wide": linear(4096)}, X)
    narrow, wide = etnpu.report(edge).delegates
    assert len(compiles) == 2
    assert wide.estimated_cycles > 2 * narrow.estimated_cycles > 0
    assert wide.estimated_ddr_bytes > 2 * 64 * 4096 > narrow.estimated_ddr_bytes
    assert (wide.estimated_on, wide.estimate_stands_in_for, wide.costly_ops) == ("SA8255", None, ())


@pytest.mark.slow
def test_a_phone_borrows_the_nearest_estimate_and_says_so(tmp_path):
    plain = lower({"forward": linear()}, X, soc="SM8650")
    with etnpu.installed(estimate=True):
        edge = lower({"forward": linear()}, X, soc="SM8650")
    report = etnpu.report(edge.to_executorch())
    assert len(binary(edge)) == len(binary(plain)) and etnpu.report(plain).estimated_cycles is None
    assert report.estimated_cycles == etnpu.report(plain, estimate=True).estimated_cycles
    assert report.estimated_cycles == estimated_cycles(lower({"forward": linear()}, X).exported_program())

    report.save(tmp_path / "report.json")
    report.save(tmp_path / "report.html")
    (saved,) = json.loads((tmp_path / "report.json").read_text())["delegates"]
    assert (saved["estimated_on"], saved["estimate_stands_in_for"]) == ("SA8255", "SM8650")
    for text in (" ".join(str(report).split()), (tmp_path / "report.html").read_text()):
        assert f"estimated {saved['estimated_cycles']:,} cycles" in text and "nearest SoC to SM8650" in text
        assert "not measurements" in text


@pytest.mark.parametrize(
    "pair", ["SM8350 SA8540", "SM8450 SA8255", "SM8650 SA8255", "SM8750 SA8797", "SW6100 SAR2230P", "QCS9100 QCS9100"]
)
def test_nearest_soc(pair):
    soc, nearest = pair.split()
    assert nearest_estimated_soc(QcomChipset[soc]).name == nearest


def test_the_op_to_blame_is_named_with_its_line(tmp_path):
    def forward(m, x):
        y = m.linear(x).relu()
        return y.cumsum(-1) + y

    report = etnpu.report(lower({"forward": Net(forward, linear=linear(512))}, torch.ones(256, 64)), estimate=True)
    (costly,) = report.delegates[0].costly_ops
    assert costly.op == "aten.cumsum.default" and costly.source.endswith("return y.cumsum(-1) + y")
    report.save(tmp_path / "report.html")
    for text in (str(report), (tmp_path / "report.html").read_text()):
        assert "cost far more" in text and f"{costly.node_id} (aten.cumsum.default): about" in text


@pytest.mark.one_in(3)
@pytest.mark.parametrize("lacking", [("_API_MAJOR", 1), ("_CYCLES", -1), ("_is_writable", lambda address: False)])
def test_a_qnn_without_estimates_lowers_as_ever(lacking, monkeypatch):
    monkeypatch.setattr(profile, *lacking)
    with etnpu.installed(estimate=True):
        report = etnpu.report(lower({"forward": linear()}, X))
    assert report.fully_delegated and report.delegates[0].estimated_cycles is None and "estimate" not in str(report)


def test_only_a_compile_that_another_profiler_listens_to_stays_in_this_process(monkeypatch):
    where = lambda: str(os.getpid()).encode()
    with profile.listening():
        assert profile.apart_but_heard(where) != where()
        monkeypatch.setattr(profile, "_taps", [])  # As if someone else had wrapped QNN's functions.
        assert profile.apart_but_heard(where) == where()
        monkeypatch.undo()
