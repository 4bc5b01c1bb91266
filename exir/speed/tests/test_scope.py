"""Speed-ups last for one lowering call, however it ends."""

import contextlib
import gc
import multiprocessing
import threading
import weakref

import pytest
import torch
from executorch import exir
from executorch.exir.backend import backend_api
from executorch.exir.pass_base import _ExportPassBase
from executorch.exir.program import _program
from torch.export import _trace, decomp_utils, exported_program, graph_signature
from torch.fx.passes.utils import fuser_utils

import etnpu
from etnpu.exir import options
from etnpu.exir.speed import collector
from etnpu.exir.speed.collector import fewer_collections
from etnpu.exir.speed.scope import AVAILABLE, sped_up
from etnpu.exir.speed.tests.programs import AllBut, ListingBackend, chain, export

OWNERS = (
    *(backend_api, _ExportPassBase, _program, _trace, decomp_utils, exported_program, fuser_utils),
    *(torch.fx.GraphModule, torch._export.utils, graph_signature.ExportGraphSignature, graph_signature.InputSpec),
)


def process_state():
    patchable = [(owner, name, value) for owner in OWNERS for name, value in vars(owner).items()]
    return gc.get_threshold(), [entry for entry in patchable if callable(entry[2]) or isinstance(entry[2], property)]


def lower():
    return exir.to_edge_transform_and_lower(
        export(chain("add", "linear", "add")), partitioner=[AllBut(range(0, 16, 2))]
    )


def test_install_alone_leaves_torch_and_the_collector_as_they_are():
    before = gc.get_threshold(), torch.fx.GraphModule.recompile, exported_program._decompose_exported_program
    with etnpu.installed():
        assert (
            gc.get_threshold(),
            torch.fx.GraphModule.recompile,
            exported_program._decompose_exported_program,
        ) == before


@pytest.mark.parametrize(
    ("owner", "name"),
    [(_trace, "_produce_aten_artifact"), (fuser_utils, "insert_subgm"), (ListingBackend, "preprocess")],
    ids=["decomposing", "cutting", "compiling"],
)
def test_everything_is_undone_when_a_lowering_is_interrupted(installed, monkeypatch, owner, name):
    program, during = export(chain("add", "linear")), []

    def interrupt(*args, **kwargs):
        during.append(process_state())
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, name, interrupt)
    before = process_state()
    with pytest.raises(KeyboardInterrupt):
        exir.to_edge_transform_and_lower(program, partitioner=[AllBut(())])
    assert during[0] != before == process_state()


def test_a_finished_lowering_leaves_nothing_patched_or_pending(installed):
    before = process_state()
    module = lower().exported_program().graph_module
    assert process_state() == before
    assert "executorch_call_delegate" in vars(module)["_code"]


@pytest.fixture
def events(monkeypatch):
    events = []

    @contextlib.contextmanager
    def speedup():
        events.append("on")
        yield
        events.append("off")

    monkeypatch.setitem(AVAILABLE, "recorded", speedup)
    return events


recorded = sped_up(["recorded"])


def test_nested_calls_enter_a_speedup_once_and_disabled_ones_never(events):
    inner = recorded(lambda: events.append("call"))
    recorded(inner)()
    with options.changed(disabled_speedups=frozenset({"recorded"})):
        inner()
    inner()
    assert events == ["on", "call", "off", "call", "on", "call", "off"]


def test_threads_take_turns(events):
    other = threading.Thread(target=recorded(lambda: events.append("second")))

    def first():
        other.start()
        other.join(0.1)
        events.append("first")

    recorded(first)()
    other.join()
    assert events == ["on", "first", "off", "on", "second", "off"]


def test_a_child_forked_while_another_thread_lowers_can_lower(events):
    def in_child():
        recorded(lambda: events.append("call"))()
        assert events == ["on", "off", "on", "call", "off"]

    child, meeting = multiprocessing.get_context("fork").Process(target=in_child, daemon=True), threading.Barrier(2)
    other = threading.Thread(target=recorded(lambda: (meeting.wait(), meeting.wait())))
    other.start()
    meeting.wait()
    child.start()
    meeting.wait()
    other.join()
    child.join(30)
    assert child.exitcode == 0


def test_a_collector_that_the_user_turned_off_stays_off():
    before = gc.get_threshold()
    gc.set_threshold(0)
    try:
        with fewer_collections():
            assert gc.get_threshold()[0] == 0
    finally:
        gc.set_threshold(*before)


@pytest.mark.slow
def test_old_garbage_waits_only_until_the_process_grows(monkeypatch):
    def garbage():
        cycle = torch.nn.Identity()
        cycle.me = [cycle]
        return weakref.ref(cycle)

    monkeypatch.setattr(gc, "get_freeze_count", lambda: 0)
    monkeypatch.setattr(collector, "_user_freezes", False)
    for peak, is_collected in ((float("inf"), False), (-float("inf"), True)):
        monkeypatch.setattr(collector, "_peak_at_last_collection", peak)
        gc.collect()
        old = garbage()
        with collector.collecting_new_objects():
            new = garbage()
            gc.collect()
            assert (old() is None, new()) == (is_collected, None)
        gc.collect()
        assert old() is None


def test_objects_that_the_user_froze_are_counted_once_and_stay_frozen(monkeypatch):
    calls = []
    monkeypatch.setattr(collector, "_user_freezes", False)
    monkeypatch.setattr(gc, "get_freeze_count", lambda: calls.append("count") or 1)
    monkeypatch.setattr(gc, "unfreeze", lambda: calls.append("unfreeze"))
    for _ in range(2):
        with collector.collecting_new_objects():
            pass
    assert calls == ["count"]
