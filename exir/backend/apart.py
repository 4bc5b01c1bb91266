"""Runs native code in a forked child, so that its crash is an exception here. Importing this does not load torch.

The child sees everything that this process has registered or patched. Nothing but its result comes back.
Running out of memory is no crash of the code that it befalls, and is a MemoryError.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, BinaryIO, NoReturn, TypeVar

from etnpu.exir.backend import output
from etnpu.exir.backend.blame import IN_CHILD, modules_passed_by

Item = TypeVar("Item")
Result = TypeVar("Result")
Tell = Callable[[Any], None]

_PR_SET_PDEATHSIG = 1
_PIPE_BYTES = 2**20
_NEWS, _RESULT, _ERROR = range(3)
_WIDE_UNSIGNED = ("torch.uint16", "torch.uint32", "torch.uint64")


class Crash(ChildProcessError):
    """The child ended with no result. Its text says how, such as `Segmentation fault`."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}")
        self.exit_code = exit_code


def apart(work: Callable[[], Result]) -> Result:
    """What `work` returns, raises, prints and warns of."""
    return _relayed(lambda _tell: work(), lambda _news: None)


def each_apart(ask: Callable[[Item], Result], items: Sequence[Item]) -> list[Result | Crash]:
    """`ask` of each item. One child serves them all, unless an item ends it."""
    answers: list[Result | Crash] = []

    def ask_the_rest(tell: Tell) -> None:
        for item in items[len(answers) :]:
            tell(ask(item))

    while len(answers) < len(items):
        try:
            _relayed(ask_the_rest, answers.append)
        except Crash as crash:
            answers.append(crash)
    return answers[: len(items)]


def _relayed(work: Callable[[Tell], Result], listen: Tell) -> Result:
    def recording(tell: Tell) -> Result:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, kind, file, line, *_: tell((True, (str(text), kind, file, line)))
            return work(lambda news: tell((False, news)))

    def hear(message: tuple[bool, Any]) -> None:
        (warned.append if message[0] else listen)(message[1])

    printed, warned = output.Output(), list[Any]()
    try:
        with output.captured() as printed:
            return in_child(recording, hear)
    finally:
        output.show(printed.text)
        if re.search("std::bad_alloc|Cannot allocate memory", printed.text):  # Native code may go on to blame an op.
            raise MemoryError("The vendor's compiler or emulator ran out of memory.")
        for warning in warned:
            warnings.warn_explicit(*warning)


def in_child(work: Callable[[Tell], Result], listen: Tell) -> Result:
    """`listen` gets, as they come, the values that `work` tells. The child never outlives this call or this process."""
    if not hasattr(os, "fork"):
        return work(listen)
    output.flush()
    parent, (reading, writing) = os.getpid(), os.pipe()
    _widen(writing)
    with open(reading, "rb") as receiver, open(writing, "wb") as sender:
        if not (child := os.fork()):
            _serve(work, sender, parent)
        try:
            sender.close()
            while (message := _receive(receiver)) and message[0] == _NEWS:
                listen(message[1])
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            exit_code = _wait_for(child)
    if message is None and exit_code == -signal.SIGKILL:
        raise MemoryError("The system killed a child process (SIGKILL), as it does when memory runs out.")
    if message is None:
        raise Crash(exit_code)
    if message[0] == _ERROR:
        raise _unpacked(*message[1])
    return message[1]


def _widen(pipe: int) -> None:
    """The usual 64 KB make the two processes take turns a thousand times for a small model."""
    import fcntl

    with contextlib.suppress(AttributeError, OSError):  # Only Linux can, and within a limit for each user.
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _receive(receiver: BinaryIO) -> tuple[int, Any] | None:
    try:
        return pickle.load(receiver)
    except (EOFError, pickle.UnpicklingError):
        return None


def _wait_for(child: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except ChildProcessError:  # A process that ignores SIGCHLD gets no exit codes.
        return 1


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch pickles its wide unsigned types, and then cannot load them."""
        is_unsigned = type(value).__module__ == "torch" and str(getattr(value, "dtype", "")) in _WIDE_UNSIGNED
        return (sys.modules["torch"].from_numpy, (value.numpy(),)) if is_unsigned else NotImplemented


def _serve(work: Callable[[Tell], Any], sender: BinaryIO, parent: int) -> NoReturn:
    def send(kind: int, value: Any) -> None:
        parts: list[bytes] = []  # All or nothing is sent, and a compiled blob is not copied on the way.
        _Pickler(SimpleNamespace(write=parts.append), pickle.HIGHEST_PROTOCOL).dump((kind, value))
        sender.writelines(parts)
        sender.flush()

    try:
        try:
            _become_child_of(parent)
            send(_RESULT, work(lambda news: send(_NEWS, news)))
        except Exception as error:
            error.add_note(f"In the child process:\n{''.join(traceback.format_tb(error.__traceback__))}")
            send(_ERROR, _packed(error))
        finally:
            output.flush()
    finally:
        os._exit(1)  # Only read where nothing was sent, as after Vela's sys.exit().


def _become_child_of(parent: int) -> None:
    import resource

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    output.start_child()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A search for the op at fault crashes many times.
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() > 1:
        torch.set_num_threads(1)  # OpenMP would wait for ever for the parent's threads.


def _packed(error: BaseException) -> tuple[Any, ...]:
    """Pickle would call the class with `args`, which few exceptions of a library take."""
    cause = error.__cause__ and _packed(error.__cause__)
    origin = {IN_CHILD: modules_passed_by(error)}
    try:
        pickle.dumps(parts := (type(error), error.args, vars(error) | origin, cause))
    except Exception:
        return RuntimeError, (f"{type(error).__name__}: {error}",), origin, cause
    return parts


def _unpacked(kind: type[BaseException], args: tuple, fields: dict[str, Any], cause: Any) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args, error.__cause__ = args, cause and _unpacked(*cause)
    vars(error).update(fields)
    return error
