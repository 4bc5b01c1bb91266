import ctypes
import os
import select
import signal
import threading
import time
import warnings

import pytest

from etnpu.exir.backend.apart import Crash, apart, each_apart, in_child
from etnpu.exir.backend.blame import is_our_bug
from etnpu.exir.backend.output import captured
from etnpu.exir.speed.scope import turn


def die():
    signal.raise_signal(signal.SIGABRT)


def test_results_errors_and_warnings_come_back():
    class Local(Exception):
        pass

    def fail():
        raise Local("no pickle can name this class")

    with pytest.warns(UserWarning, match="careful"):
        assert apart(lambda: warnings.warn("careful", stacklevel=1) or os.getpid()) != os.getpid()
    with pytest.raises(ZeroDivisionError):
        apart(lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="Local: no pickle"):
        apart(fail)


def test_a_fatal_item_costs_only_its_own_answer():
    answers = each_apart(lambda n: n or die(), [1, 0, 2, 0])
    assert [str(each) if isinstance(each, Crash) else each for each in answers] == [1, "Aborted", 2, "Aborted"]


def test_a_child_dies_with_a_parent_that_is_killed():
    reading, writing = os.pipe()  # Only the end of all who hold it closes it.

    def parent():
        in_child(lambda tell: tell("started") or time.sleep(60), lambda _: die())

    with pytest.raises(Crash):
        apart(parent)
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert select.select([pipe], [], [], 20)[0]


def test_a_child_forked_while_another_thread_lowers_gets_its_turn():
    lowering, done = threading.Event(), threading.Event()

    def lower():
        with turn():
            lowering.set()
            done.wait()

    threading.Thread(target=lower).start()
    lowering.wait()
    try:
        assert apart(lambda: turn().acquire(timeout=20))
    finally:
        done.set()


@pytest.mark.parametrize(
    "exhaust", [lambda: signal.raise_signal(signal.SIGKILL), lambda: os.write(2, b"what(): std::bad_alloc") and die()]
)
def test_lack_of_memory_is_no_crash(exhaust):
    with pytest.raises(MemoryError):
        each_apart(lambda _: exhaust(), [1])


def test_a_library_that_keeps_cs_stream_can_write_to_it_afterwards(capfd):
    libc = ctypes.CDLL(None)
    with captured() as printed:
        kept = ctypes.c_void_p(ctypes.c_void_p.in_dll(libc, "stdout").value)
        libc.puts(b"inside")
        apart(lambda: os.write(1, b"in a child"))
    libc.fputs(b"afterwards", kept)
    assert (printed.text, capfd.readouterr().out) == ("inside\nin a child", "afterwards")


@pytest.mark.parametrize(("module", "is_ours"), [("executorch.backends.arm.vela", False), ("etnpu.rules", True)])
def test_an_error_is_blamed_on_the_code_that_raised_it_in_the_child(module, is_ours):
    with pytest.raises(ZeroDivisionError) as caught:
        apart(eval("lambda: 1 / 0", {"__name__": module}))
    assert is_our_bug(caught.value) == is_ours
