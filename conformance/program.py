"""A generated program: its Python source, and whether a rounding lowering can be asked to match it."""

from __future__ import annotations

import dataclasses
import functools
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from conformance.judge import Case, fits, is_steady
from conformance.modes import Mode

_HEADER = """import torch
import torch.nn.functional as F
from torch.nn import Parameter

from conformance.tensors import distinct, floats, integers, masks, quarters
from etnpu.exir.tests.toy import Net
"""
_NAME = re.compile(r"\b(?:m\.[wcs]|[xv])\d+\b")
_WEIGHT_STEP = 2**-8
_TO_GRID = 4  # Real rounding, which makes near values equal. It is what `x != 0` or a tie would see.
_NUDGES = (1, -1, 2, -2, 3, -3, _TO_GRID)  # A seed and its negative move every value opposite ways.


@dataclass(frozen=True)
class Leaf:
    """An input `x0`, a weight `m.w0`, a constant `m.c0`, or a buffer `m.s0` that may be written."""

    name: str
    maker: str  # a call to `conformance.tensors`, without its seed and closing bracket
    seed: int

    @property
    def is_input(self) -> bool:
        return self.name.startswith("x")

    def source(self) -> str:
        made = f"{self.maker}, seed={self.seed}{' + call' * self.is_input})"
        return f"Parameter({made})" if self.name.startswith("m.w") else made


@dataclass(frozen=True)
class Program:
    leaves: tuple[Leaf, ...]
    lines: tuple[str, ...]  # Each makes one value, as `v0 = ...`, or writes to the first name in it.
    outputs: tuple[str, ...]
    calls: int

    def source(self) -> str:
        """Python that defines `model` and `calls`, once `_HEADER` has run."""
        inputs = [leaf for leaf in self.leaves if leaf.is_input]
        parts = [f", {leaf.name[2:]}={leaf.source()}" for leaf in self.leaves if not leaf.is_input]
        body = "".join(f"    {line}\n" for line in (*self.lines, f"return {', '.join(self.outputs)}"))
        return (
            f"def f(m, {', '.join(leaf.name for leaf in inputs)}):\n{body}\n"
            f"model = Net(f{''.join(parts)})\n"
            f"calls = [({', '.join(leaf.source() for leaf in inputs)},) for call in range({self.calls})]\n"
        )

    def without_unread_leaves(self) -> Program:
        """One input stays, since a program needs one."""
        read = set(names_in(" ".join(self.lines + self.outputs)))
        inputs = [leaf.name for leaf in self.leaves if leaf.is_input]
        read.update(inputs[:1] if read.isdisjoint(inputs) else ())
        return dataclasses.replace(self, leaves=tuple(leaf for leaf in self.leaves if leaf.name in read))


def names_in(line: str) -> list[str]:
    return _NAME.findall(line)


def is_write(line: str) -> bool:
    return not re.match(r"v\d+ = ", line)


def case_from(source: str) -> Case:
    scope = _scope()
    exec(source, scope)
    return Case(scope["model"], scope["calls"])


@functools.cache
def _imports() -> dict[str, Any]:
    scope: dict[str, Any] = {}
    exec(_HEADER, scope)
    return scope


def _scope() -> dict[str, Any]:
    return dict(_imports())


@functools.lru_cache(1024)
def _compiled(source: str, kind: str = "exec") -> types.CodeType:
    return compile(source, "<program>", kind)


@functools.lru_cache(1024)
def value_of(leaf: Leaf, call: int = 0) -> torch.Tensor:
    return eval(leaf.source(), {**_imports(), "call": call}).detach()


def values_of(program: Program, mode: Mode) -> dict[str, torch.Tensor] | None:
    """The first call's values by name, or None if the program fails, overflows or is ill-conditioned in eager."""
    try:
        exact = list(_Run(program, mode).values())
    except (RuntimeError, IndexError, ValueError, TypeError, NameError, AssertionError):
        return None
    if not all(fits(value) and value.abs().max() < 2000 for value in exact if value.numel() and _is_number(value)):
        return None
    try:
        steady = all(is_steady(exact, list(_Run(program, mode, nudge).values()), mode) for nudge in _NUDGES)
    except (RuntimeError, IndexError):  # A nudged index went out of bounds.
        return None
    return _Run(dataclasses.replace(program, calls=1), mode).final() if steady else None


def _is_number(value: torch.Tensor) -> bool:
    return value.dtype != torch.bool


class _Run:
    """Runs a program in eager. With a `nudge`, each value moves by twice as much as rounding it could."""

    def __init__(self, program: Program, mode: Mode, nudge: int = 0) -> None:
        self.program, self.mode, self.nudge = program, mode, nudge
        self.generator = torch.Generator().manual_seed(abs(nudge))
        self.scope = {**_imports(), "m": types.SimpleNamespace()}

    def values(self) -> Iterator[torch.Tensor]:
        """What each line makes or writes, and then each output, call after call."""
        for call in range(self.program.calls):
            for leaf in self.program.leaves:
                if leaf.is_input or not call:
                    holder = self.scope if leaf.is_input else vars(self.scope["m"])
                    value = holder[leaf.name.removeprefix("m.")] = value_of(leaf, call).clone()
                    self._round(value, _WEIGHT_STEP if self.mode.is_quantized and "w" in leaf.name else None)
            for line in self.program.lines:
                exec(_compiled(line), self.scope)
                result, *operands = map(self._read, names_in(line))
                if is_write(line):
                    self._round(result if result._base is None else result._base)
                elif not any(shares_memory(result, operand) for operand in operands):
                    self._round(result)
                yield result.clone()
            yield from (self._read(name).clone() for name in self.program.outputs)

    def final(self) -> dict[str, torch.Tensor]:
        list(self.values())
        made = [names_in(line)[0] for line in self.program.lines]
        return {name: self._read(name) for name in [leaf.name for leaf in self.program.leaves] + made}

    def _read(self, name: str) -> torch.Tensor:
        return getattr(self.scope["m"], name[2:]) if name.startswith("m.") else self.scope[name]

    def _round(self, x: torch.Tensor, step: float | None = None) -> None:
        if self.nudge == _TO_GRID:
            x.copy_(self.mode.rounded(x, step))
        elif self.nudge and x.is_floating_point():
            signs = torch.randint(2, x.shape, generator=self.generator) * 2 - 1
            x.copy_(self.mode.nudged(x, signs if self.nudge > 0 else -signs, step))


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata
