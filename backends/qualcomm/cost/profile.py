"""Reads the estimate that HTP's compiler reports, as profile events, when it finalizes a graph.

ExecuTorch asks for no profile there, so two entries of QNN's public function table are wrapped for a block.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from etnpu.backends.qualcomm.utils.sdk import ensure_sdk
from etnpu.exir.backend.apart import apart

_API_MAJOR = 2  # Within it, the table only grows at its end.
_CONTEXT_CREATE, _GRAPH_FINALIZE = 9, 19
_PROFILE_CREATE, _GET_EVENTS, _GET_SUB_EVENTS, _GET_EVENT_DATA, _PROFILE_FREE = 28, 30, 31, 32, 34
_BASIC_LEVEL = 1
_CYCLES, _UNCOSTED_OPS = 2006, 2017
_NEEDED_TRAFFIC = 2011, 2016  # Reading inputs and weights, and writing outputs.
_SPILLS = 2012, 2013  # Reading back what did not fit on the chip, and writing it.

_Pointer = ctypes.c_void_p
_lock = threading.RLock()
_taps: list[_Tap] = []


class Profile(NamedTuple):
    cycles: int
    ddr_bytes: int
    uncosted_ops: int  # The compiler has no model of these, and counts a guess.
    spilled_bytes: int = 0  # of `ddr_bytes`


class _Interface(ctypes.Structure):
    _fields_ = (
        ("backend_id", ctypes.c_uint32),
        ("provider", ctypes.c_char_p),
        ("core_version", ctypes.c_uint32 * 3),
        ("backend_version", ctypes.c_uint32 * 3),
        ("functions", _Pointer * (_PROFILE_FREE + 1)),
    )


class _Event(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_uint32),
        ("unit", ctypes.c_uint32),
        ("value", ctypes.c_uint64),
        ("name", ctypes.c_char_p),
    )


@contextlib.contextmanager
def listening() -> Iterator[list[Profile | None]]:
    """Gets an entry for each graph that this thread compiles in the block, or none if QNN cannot be asked."""
    table = _function_table()
    if table is None:
        yield []
        return
    with _lock:
        tap = _Tap(list(table))
        wrappers = {
            _CONTEXT_CREATE: _signature(4)(tap.create_context),
            _GRAPH_FINALIZE: _signature(3)(tap.finalize_graph),
        }
        _taps.append(tap)
        try:
            for index, wrapper in wrappers.items():
                table[index] = ctypes.cast(wrapper, _Pointer).value
            yield tap.profiles
        finally:
            _taps.pop()
            for index in wrappers:
                table[index] = tap.functions[index]


def apart_but_heard(compile_graphs: Callable[..., Any], *graphs: Any) -> bytes:
    """Compiles in a child, and brings back what `listening` heard there. Another profiler hears only this process."""
    table = _function_table()
    finalize = _taps[0].functions[_GRAPH_FINALIZE] if _taps else table and table[_GRAPH_FINALIZE]
    if finalize and b"libQnn" not in _mapping(finalize)[-1]:
        return compile_graphs(*graphs)
    binary, heard = apart(lambda: (bytes(compile_graphs(*graphs)), [tap.profiles for tap in _taps]))
    for tap, profiles in zip(_taps, heard):
        tap.profiles[:] = profiles
    return binary


class _Tap:
    def __init__(self, functions: list[int]) -> None:
        self.functions = functions
        self.profiles: list[Profile | None] = []
        self._thread = threading.get_ident()
        self._backend: int | None = None

    def create_context(self, backend: int, *rest: int) -> int:
        if threading.get_ident() == self._thread:
            self._backend = backend
        return self._call(_CONTEXT_CREATE, backend, *rest)

    def finalize_graph(self, graph: int, profile: int | None, signal: int | None) -> int:
        if threading.get_ident() != self._thread:
            return self._call(_GRAPH_FINALIZE, graph, profile, signal)
        own = _Pointer()
        if not profile:
            self._call(_PROFILE_CREATE, self._backend, _BASIC_LEVEL, ctypes.byref(own))
        profile = profile or own.value
        status = self._call(_GRAPH_FINALIZE, graph, profile, signal)
        totals = self._totals(_GET_EVENTS, profile) if profile and not status else collections.Counter()
        needed, spilled = (sum(totals[kind] for kind in kinds) for kinds in (_NEEDED_TRAFFIC, _SPILLS))
        heard = Profile(totals[_CYCLES], needed + spilled, totals[_UNCOSTED_OPS], spilled)
        self.profiles.append(heard if _CYCLES in totals else None)
        if own:
            self._call(_PROFILE_FREE, own)
        return status

    def _totals(self, getter: int, owner: int) -> collections.Counter[int]:
        """The values of all events under `owner`, by type."""
        ids, count = ctypes.POINTER(ctypes.c_uint64)(), ctypes.c_uint32()
        self._call(getter, owner, ctypes.byref(ids), ctypes.byref(count))
        totals: collections.Counter[int] = collections.Counter()
        for event_id in [ids[at] for at in range(count.value)]:
            event = _Event()
            self._call(_GET_EVENT_DATA, event_id, ctypes.byref(event))
            totals[event.type] += event.value
            totals.update(self._totals(_GET_SUB_EVENTS, event_id))
        return totals

    def _call(self, index: int, *args: Any) -> int:
        return _signature(len(args))(self.functions[index])(*args)


def _signature(arity: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_uint64, *[_Pointer] * arity)


def _function_table() -> Any:
    """That of the HTP library which ExecuTorch has loaded or will load, if it is of a kind that we can wrap."""
    ensure_sdk()
    try:
        library = ctypes.CDLL("libQnnHtp.so")
    except OSError:
        return None
    providers, count = ctypes.POINTER(ctypes.POINTER(_Interface))(), ctypes.c_uint32()
    if library.QnnInterface_getProviders(ctypes.byref(providers), ctypes.byref(count)) or not count.value:
        return None
    interface = providers[0].contents
    table = interface.functions
    used = (
        _CONTEXT_CREATE,
        _GRAPH_FINALIZE,
        _PROFILE_CREATE,
        _GET_EVENTS,
        _GET_SUB_EVENTS,
        _GET_EVENT_DATA,
        _PROFILE_FREE,
    )
    is_known = interface.core_version[0] == _API_MAJOR and all(table[index] for index in used)
    return table if is_known and _is_writable(ctypes.addressof(table)) else None


def _is_writable(address: int) -> bool:
    """Another build of QNN may keep its table in read-only memory, where a write would kill the process."""
    return b"w" in _mapping(address)[1]


def _mapping(address: int) -> list[bytes]:
    """The fields of its line in the process's memory map: the second has its permissions, and the last its file."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split(b"-"))
        if start <= address < end:
            return line.split(maxsplit=5)
    return [b"", b""]
