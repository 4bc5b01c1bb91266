"""The one place that diverts output. It takes that of one thread, and of the children that the thread forks.

Other threads go on writing to the file descriptors, so those are replaced only in a child. Elsewhere, native code is
caught through C's `stdout` and `stderr`, which Python does not use. Importing this does not load torch.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import os
import platform
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

_NAMES = {1: "stdout", 2: "stderr"}
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None  # Its streams can be assigned.

_lock = threading.Lock()
_is_child = False


@dataclass
class Output:
    text: str = ""


class _Diversion(NamedTuple):
    thread: int
    file: IO[str]


class _CStream:
    """Has a stand-in for `stdout` or `stderr`. That is never closed, since a library may keep it."""

    def __init__(self, libc: ctypes.CDLL, number: int) -> None:
        self._number, self._descriptor = number, os.open(os.devnull, os.O_WRONLY)
        self._variable = ctypes.c_void_p.in_dll(libc, _NAMES[number])
        libc.fdopen.restype = ctypes.c_void_p
        self._original, self._stand_in = self._variable.value, libc.fdopen(self._descriptor, b"w")
        libc.setbuf(ctypes.c_void_p(self._stand_in), None)

    def lead_to(self, file: IO[str] | None) -> None:
        with contextlib.suppress(OSError):  # The process may have closed its standard streams.
            os.dup2(file.fileno() if file else self._number, self._descriptor, inheritable=False)
        self._variable.value = self._stand_in if file else self._original


_diversions: list[_Diversion] = []


@functools.cache
def _c_streams() -> list[_CStream]:
    return [_CStream(_LIBC, number) for number in _NAMES] if _LIBC else []


@contextlib.contextmanager
def captured() -> Iterator[Output]:
    """The text is there when the block has ended."""
    output = Output()
    with tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace", buffering=1) as file:
        try:
            with _diverted(file), _descriptors_to(file):
                yield output
        finally:
            file.seek(0)
            output.text = file.read()


def show(text: str) -> None:
    """Writes to standard error, if there is one."""
    if text and sys.stderr is not None:
        sys.stderr.write(text)
        flush()


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    if _LIBC:
        _LIBC.fflush(None)


def start_child() -> None:
    """Sends all that a new child prints to where the output of the thread that forked it goes."""
    global _is_child, _lock
    _is_child, _lock = True, threading.Lock()
    faulthandler.disable()  # It would print a fatal error for each crash that is outlived.
    if file := _own_file():
        send_all_to(file.fileno())


def send_all_to(descriptor: int) -> None:
    """For the rest of a child's life."""
    for number in _NAMES:
        os.dup2(descriptor, number)
    _diversions.clear()
    for stream in _c_streams():
        stream.lead_to(None)
    sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115


def _own_file() -> IO[str] | None:
    return next((each.file for each in reversed(_diversions) if each.thread == threading.get_ident()), None)


class _ByThread:
    """A library that is first imported meanwhile may keep this stream, and it goes on working."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return (_own_file() or self.stream).write(text)

    def flush(self) -> None:
        getattr(_own_file() or self.stream, "flush", lambda: None)()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextlib.contextmanager
def _diverted(file: IO[str]) -> Iterator[None]:
    def update(change: Callable[[_Diversion], None]) -> None:
        flush()
        with _lock:
            change(_Diversion(threading.get_ident(), file))
            for stream in _c_streams():
                stream.lead_to(_diversions[-1].file if _diversions else None)
            for name in _NAMES.values():
                plain = current.stream if isinstance(current := getattr(sys, name), _ByThread) else current
                setattr(sys, name, _ByThread(plain) if _diversions and plain is not None else plain)

    update(_diversions.append)
    try:
        yield
    finally:
        update(_diversions.remove)


@contextlib.contextmanager
def _descriptors_to(file: IO[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number in _NAMES if _is_child else ():
            stack.callback(os.close, original := os.dup(number))
            stack.callback(os.dup2, original, number)
            os.dup2(file.fileno(), number)
        yield
