import dataclasses
import html.parser
import json
import re
from pathlib import Path

import pytest
import torch
from executorch import exir
from hypothesis import given, settings, strategies as st
from torch import nn

import etnpu
from etnpu._report import page
from etnpu._report.causes import by_cause
from etnpu._report.records import CpuOp, Delegate, Op
from etnpu._report.result import Report
from etnpu.backends.qualcomm.tests import harness as htp
from etnpu.exir.graph.reasons import Cause
from etnpu.exir.tests.toy import Fn, Net

HOSTILE = "</title></svg><script>alert(1)</script>\"'><img src=x onerror=alert(1)>{{7*7}}[red]\x1b[2J\u202e"


class InDoubles(nn.Module):
    def forward(self, x):
        return x.to(torch.float64).sin().float()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 6)
        self.blocks = nn.Sequential(InDoubles(), nn.ReLU(), nn.Linear(6, 3), nn.Tanh())

    def forward(self, x):
        return self.blocks(self.stem(x))


def lower_mixed(**skips):
    with etnpu.installed():
        return htp.lower(Mixed(), (torch.randn(2, 4),), **skips)


@pytest.fixture(scope="module")
def mixed():
    return lower_mixed(skip_node_op_set={"aten.tanh.default"})


def cpu_op(step, text="x", cause="shape"):
    return CpuOp(f"{text}_{step}", text, text, f"{text}.py:{step}: {text}", text, step, cause, text, (text,), (text,))


def delegate(step, text="x", size=1):
    return Delegate(f"{text}_{step}", text, text, step, None, 8, 2**20, (Op(text, text, text, text),) * size)


class Page(html.parser.HTMLParser):
    def __init__(self, report, folder):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        report.save(folder / "report.HTML")
        self.feed((folder / "report.HTML").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.text += text

    def values(self, name):
        return [value for key, value in self.attributes if key == name]


def test_each_delegate_has_its_ops_and_bytes(mixed):
    first, second = etnpu.report(mixed).delegates
    assert (first.backend, first.input_bytes, first.output_bytes) == ("QnnBackend", 2 * 4 * 4, 2 * 6 * 4)
    assert (second.input_bytes, second.output_bytes) == (2 * 6 * 4, 2 * 3 * 4)
    assert [(op.op, op.module) for op in second.ops[-2:]] == [
        ("aten.relu.default", "blocks.1"),
        ("aten.linear.default", "blocks.2"),
    ]


def test_each_cpu_op_has_its_place_and_reason(mixed):
    report = etnpu.report(mixed)
    cast, *_, tanh = report.cpu_ops
    assert (cast.cause, cast.module) == ("data_type", "blocks.0") and "float64" in cast.detail
    assert re.fullmatch(rf"{re.escape(__file__)}:\d+: return x\.to\(.*", cast.source)
    assert (tanh.op, tanh.cause, tanh.module) == ("aten.tanh.default", "skipped", "blocks.3")
    assert cast.step < report.delegates[1].step < tanh.step
    assert not report.fully_delegated
    for fact in ("2 delegates", "Data type", "float64", "blocks.0", tanh.node_id, "Take them out of the skip sets"):
        assert fact in str(report)


def test_node_ids_are_those_that_skip_sets_take(mixed):
    linear = etnpu.report(mixed).delegates[1].ops[-1]
    last = etnpu.report(lower_mixed(skip_node_id_set={linear.node_id})).cpu_ops[-1]
    assert (last.node_id, last.op, last.module, last.cause) == (linear.node_id, linear.op, "blocks.2", "skipped")
    assert "aten.addmm.default" in last.runs_as


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
def test_a_serialized_program_gives_the_same_verdict(installed):
    model = Net(lambda self, x: self.total.add_(x) * 2, total=torch.zeros(1, 4))
    edge = htp.lower(model, (torch.ones(1, 4),), skip_mutable_buffer=True)
    before = etnpu.report(edge)
    after = etnpu.report(edge.to_executorch())
    assert before.fully_delegated and after.fully_delegated
    # Serializing adds the steps that give the buffer its first value.
    assert [dataclasses.replace(each, step=0) for each in (*after.delegates, *before.delegates)] == [
        dataclasses.replace(before.delegates[0], step=0)
    ] * 2


def test_methods_and_branches_of_a_program_lowered_without_etnpu():
    branching = Fn(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)))
    programs = {"b": branching, "a": nn.ReLU()}
    report = etnpu.report(exir.to_edge({k: torch.export.export(m, (torch.ones(2),)) for k, m in programs.items()}))
    assert [(op.method, op.op) for op in report.cpu_ops if "sum" not in op.op and "gt" not in op.op] == [
        ("a", "aten.relu.default"),
        ("b", "cond"),
        ("b", "aten.sin.default"),
        ("b", "aten.cos.default"),
    ]
    assert "call etnpu.install() before lowering" in " ".join(str(report).split())


def test_version_1_of_the_json_format_does_not_drift(installed, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(4, 3))

        def forward(self, x):
            return self.encoder(x).tanh()

    edge = htp.lower(Model(), (torch.ones(2, 4),), skip_node_op_set={"aten.tanh.default"})
    etnpu.report(edge).save(tmp_path / "report.json")
    text = re.sub(r'"[^"]+\.py:\d+:', '"model.py:12:', (tmp_path / "report.json").read_text())
    text = re.sub(r'(?<="compiled_bytes": )[1-9]\d*', "45056", text)
    document, old = json.loads(text), json.loads(Path(__file__).with_name("report_v1.json").read_text())
    for delegate in document["delegates"]:  # Later fields only add to the format.
        assert delegate.pop("qnn_version") == "2.51.0"
        assert not any(delegate.pop(key) for key in list(delegate) if key not in old["delegates"][0])
    assert [each["name"] for each in document.pop("methods")] == ["forward"]
    assert not any(document.pop(key) for key in list(document) if key not in old)
    assert document == old


def test_version_1_keeps_its_causes_and_each_has_advice():
    assert set(Cause) >= {
        *("data_type", "shape", "skipped", "no_builder", "no_runtime_input"),
        *("size_limit", "rejected", "compile_failed", "boundary"),
    }
    groups = by_cause([cpu_op(step, cause=cause.value) for step, cause in enumerate(Cause)])
    assert len(groups) == len(Cause) and all(group.advice for group in groups)


def test_names_are_shown_and_never_obeyed(tmp_path):
    hostile = Report((delegate(0, HOSTILE),), (cpu_op(1, HOSTILE),))
    shown, harmless = Page(hostile, tmp_path), Page(Report((delegate(0),), (cpu_op(1),)), tmp_path)
    assert shown.tags == harmless.tags and not {"script", "link", "img"} & shown.tags
    assert [key for key, _ in shown.attributes] == [key for key, _ in harmless.attributes]
    assert "<script>alert(1)</script>" in shown.text and "{{7*7}}" in shown.text
    assert "[red]" in str(hostile)
    assert not {"\x1b", "\u202e"} & {*str(hostile), *shown.text}

    hostile.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["cpu_ops"][0]["module"] == HOSTILE


def test_thousands_of_nodes_print_briefly_and_are_all_on_the_page(tmp_path):
    ops = tuple(cpu_op(step) for step in range(1, 2000, 2))
    report = Report(tuple(delegate(step, size=2) for step in range(0, 2000, 2)), ops)
    assert len(str(report).splitlines()) < 200 and "975 more ops" in str(report)
    shown = Page(report, tmp_path)
    assert {op.node_id for op in ops} <= set(re.findall(r"x_\d+?(?=x)", shown.text))
    assert {link.removeprefix("#") for link in shown.values("href")} <= set(shown.values("id"))


@settings(max_examples=40)
@given(st.lists(st.none() | st.integers(0, 4000), min_size=1, max_size=60))
def test_the_picture_holds_every_delegate_in_order_and_no_blocks_overlap(sizes):
    steps = [cpu_op(step) if size is None else delegate(step, size=size) for step, size in enumerate(sizes)]
    rows = page._rows(steps)
    assert [block.first for row in rows for block in row if block.on_npu] == [
        step for step in steps if isinstance(step, Delegate)
    ]
    for row in rows:
        edges = [edge for block in row for edge in (block.x, block.x + block.width)]
        assert edges == sorted(set(edges)) and edges[-1] <= page._ROW_WIDTH


def test_conversions_alone_are_full_delegation_only_beside_a_delegate():
    conversion = cpu_op(1, cause="boundary")
    assert Report((delegate(0),), (conversion,)).fully_delegated
    assert not Report((delegate(0),), (dataclasses.replace(conversion, method="other"),)).fully_delegated


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="not a ReLU"):
        etnpu.report(nn.ReLU())
    with pytest.raises(ValueError, match=r"\.json or \.html"):
        Report((), ()).save(tmp_path / "report.txt")
    with pytest.raises(FileNotFoundError, match=r"absent/report\.json"):
        Report((), ()).save(tmp_path / "absent" / "report.json")
    assert not list(tmp_path.iterdir())
