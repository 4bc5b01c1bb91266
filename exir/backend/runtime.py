"""Where a .pte runs, and the first such place: ExecuTorch's desktop runtime."""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch.export import ExportedProgram

from etnpu._compat.private.torch import tree_map_only
from etnpu.exir.graph.stored import user_inputs


class RunError(RuntimeError):
    """Compiled code could not be loaded or run."""


class Loaded(Protocol):
    """One load of a .pte, whose methods keep their state from call to call."""

    def run(self, program: ExportedProgram, inputs: Sequence[Any], method: str = "forward") -> list[Any]:
        """`program` is what the method was serialized from. Raises Crash or RunError."""


class Site(Protocol):
    """The desktop or a device."""

    name: str | None  # None is the desktop, where each backend names its own runner.
    runs_a_mix: bool  # Whether one load takes calls of several methods and shapes.
    milliseconds: Mapping[str, Sequence[float]]  # What the calls of each method took, if that means anything.

    def load(self, pte: bytes, methods: Sequence[str] = ("forward",)) -> Loaded: ...


class Desktop:
    name: str | None = None
    runs_a_mix = True
    milliseconds: Mapping[str, Sequence[float]] = types.MappingProxyType({})

    def load(self, pte: bytes, methods: Sequence[str] = ("forward",)) -> Loaded:
        return LoadedPte(pte)


_site: contextvars.ContextVar[Site] = contextvars.ContextVar("site")


def current_site() -> Site:
    return _site.get(Desktop())


@contextlib.contextmanager
def running_on(site: Site) -> Iterator[Site]:
    token = _site.set(site)
    try:
        yield site
    finally:
        _site.reset(token)


class LoadedPte:
    def __init__(self, pte: bytes) -> None:
        importlib.import_module("executorch.kernels.quantized")  # Registers the CPU Q/DQ kernels.
        self._pte, self._methods = pte, dict[str, Any]()
        with _running():
            self._program = importlib.import_module("executorch.runtime").Runtime.get().load_program(pte)

    def run(self, program: ExportedProgram, inputs: Sequence[Any], method: str = "forward") -> list[Any]:
        pairs = zip(inputs, user_inputs(program), strict=True)
        with _running():
            if method not in self._methods:
                self._methods[method] = self._program.load_method(method)
            outputs = self._methods[method].execute([laid_out(value, slot.meta.get("val")) for value, slot in pairs])
        return tree_map_only(torch.Tensor, torch.clone, list(outputs))  # The next call writes to the same memory.


def laid_out(value: Any, slot: Any) -> Any:
    """A copy in the memory order that was exported, since the runtime takes no other and may write to it."""
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_permuted(value.shape, slot.dim_order(), dtype=slot.dtype).copy_(value)


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(f"ExecuTorch's runtime could not run the program on this machine: {error}") from error
