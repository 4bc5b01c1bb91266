"""No speed-up changes what a lowering gives."""

import logging

import pytest
import torch
from executorch import exir
from hypothesis import example, given, settings, strategies as st

import etnpu
from etnpu.exir.speed.scope import sped_up
from etnpu.exir.speed.speedups import SPEEDUPS
from etnpu.exir.speed.tests.programs import PURE, STEPS, WRITING, AllBut, chain, export, steps_of
from etnpu.exir.tests.same_graph import differences
from etnpu.exir.tests.toy import Fn

pytestmark = pytest.mark.usefixtures("installed")
UNCHECKED = exir.EdgeCompileConfig(_check_ir_validity=False)


def lower(program, refused=(3, 11)):
    return exir.to_edge_transform_and_lower(program, partitioner=[AllBut(refused)], compile_config=UNCHECKED)


def assert_same_without_speedups(produce):
    fast = sped_up(SPEEDUPS)(produce)()
    with etnpu.installed(speedups=False):
        assert not differences(produce(), fast)


@pytest.fixture
def whole_traces(caplog):
    """Why each decomposition so far was left to torch."""
    caplog.set_level(logging.DEBUG, "etnpu.exir.speed")
    return lambda: [record.message for record in caplog.records if record.name.startswith("etnpu.exir.speed")]


def test_every_kind_of_op_lowers_the_same_from_templates(whole_traces):
    program = export(chain(*PURE))
    assert_same_without_speedups(lambda: lower(program).exported_program())
    assert whole_traces() == []


def test_writes_to_a_whole_buffer_lower_the_same_from_templates(whole_traces):
    program = export(
        chain("buffer_view", "write_buffer", "write_cache", "buffer_view", "overwrite_buffer", "add", "add")
    )
    assert_same_without_speedups(lambda: lower(program).exported_program())
    assert whole_traces() == []


@pytest.mark.slow
def test_leaving_out_any_one_speedup_changes_nothing():
    program = export(chain("linear", "chunks", "promotion"))
    fast = lower(program).exported_program()
    for name in SPEEDUPS:
        with etnpu.installed(speedups={name: False}):
            assert not differences(lower(program).exported_program(), fast), name


def test_the_pte_has_the_same_bytes():
    program = export(chain("linear", "write_buffer", "maximum", "conv"))
    fast = lower(program, range(0, 16, 4)).to_executorch().buffer
    with etnpu.installed(speedups=False):
        assert lower(program, range(0, 16, 4)).to_executorch().buffer == fast


# Decomposing attention changes its strides, and torch itself then refuses some views of it.
@pytest.mark.slow
@settings(max_examples=10)
@given(steps_of([name for name in (*STEPS, *WRITING) if name != "attention"], most=6))
@example([("write_row", 0, 0), *chain("add")])
def test_random_programs_decompose_the_same(steps):
    program = export(steps)
    assert_same_without_speedups(lambda: program.run_decompositions({}).run_decompositions())


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([("write", 1, 0)], id="input"),
        pytest.param(chain("write_buffer_row"), id="a view of a buffer"),
        pytest.param([*chain("add", "transpose", "write"), ("add", 0, 2)], id="through a view"),
        pytest.param([*chain("add", "transpose"), ("write", 1, 0), ("add", 0, 1)], id="under a view"),
        pytest.param([*chain("add", "detach", "write"), ("add", 0, 2)], id="through detach"),
    ],
)
def test_a_write_that_is_visible_elsewhere_is_left_to_torch(steps, whole_traces):
    program = export(steps)
    assert_same_without_speedups(lambda: program.run_decompositions({}))
    assert len(whole_traces()) == 1


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        pytest.param(lambda x: x.t().reshape(-1) * 2, {"inputs": ({0: torch.export.Dim("n", max=9)},)}, id="dynamic"),
        pytest.param(lambda x: x[x > 0] * 2, None, id="data-dependent"),
        pytest.param(lambda x: torch.cond(x.sum() > 0, lambda t: t + 1, lambda t: t * 2, (x,)), None, id="cond"),
    ],
)
def test_symbols_and_control_flow_are_left_to_torch(function, shapes, whole_traces):
    program = torch.export.export(Fn(function), (torch.randn(3, 4),), dynamic_shapes=shapes)
    fast = exir.to_edge(program, compile_config=UNCHECKED).exported_program()
    with etnpu.installed(speedups=False):
        slow = exir.to_edge(program, compile_config=UNCHECKED).exported_program()
    assert [node.format_node() for node in fast.graph.nodes] == [node.format_node() for node in slow.graph.nodes]
    assert whole_traces()


@settings(max_examples=10)
@given(steps_of(["add", "maximum", "linear", "buffer", "chunks", "write_buffer"], most=8), st.sets(st.integers(0, 15)))
def test_random_partitions_are_cut_out_the_same(steps, refused):
    edge = exir.to_edge(export(steps), compile_config=UNCHECKED)
    assert_same_without_speedups(lambda: edge.to_backend(AllBut(refused)).exported_program())
