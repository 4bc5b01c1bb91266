"""Seams: the places in ExecuTorch that etnpu replaces or extends, applied all or none."""

from __future__ import annotations

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Undo = Callable[[], None]


class SeamError(RuntimeError):
    """ExecuTorch is not what the seams were written for. Nothing was changed."""


@dataclass(frozen=True)
class Seam:
    """An attribute, named `module:Owner.attribute`, and a function from its old value to its new one.

    A static or class method is handed to `extend` as a plain function, and keeps its kind.
    Seams on one target compose, the later around the earlier.
    """

    target: str
    extend: Callable[[Any], Any]

    def check(self) -> None:
        inspect.getattr_static(*self._place())

    def apply(self) -> Undo:
        owner, name = self._place()
        old = inspect.getattr_static(owner, name)
        inherited = name not in vars(owner)
        if isinstance(old, staticmethod | classmethod):
            setattr(owner, name, type(old)(self.extend(old.__func__)))
        else:
            setattr(owner, name, self.extend(old))
        return lambda: delattr(owner, name) if inherited else setattr(owner, name, old)

    def _place(self) -> tuple[Any, str]:
        module, _, path = self.target.partition(":")
        owner, _, name = path.rpartition(".")
        return pkgutil.resolve_name(f"{module}:{owner}"), name


@dataclass(frozen=True)
class EntrySeam(Seam):
    """One entry of a registry. `extend` gets None where the entry is new."""

    key: Any

    def check(self) -> None:
        if not isinstance(pkgutil.resolve_name(self.target), dict):
            raise TypeError("not a dict")

    def apply(self) -> Undo:
        registry = pkgutil.resolve_name(self.target)
        is_new, old = self.key not in registry, registry.get(self.key)
        registry[self.key] = self.extend(old)
        return lambda: registry.__delitem__(self.key) if is_new else registry.__setitem__(self.key, old)


@dataclass(frozen=True)
class EntryPointSeam(Seam):
    """The function inside one of exir's `@et_logger` entry points.

    Callers bind these with `from ... import`, so replacing the attribute would miss earlier imports.
    """

    def check(self) -> None:
        self._cell()

    def apply(self) -> Undo:
        cell = self._cell()
        old = cell.cell_contents
        cell.cell_contents = self.extend(old)
        return lambda: setattr(cell, "cell_contents", old)

    def _cell(self) -> Any:
        wrapper = pkgutil.resolve_name(self.target)
        return wrapper.__closure__[wrapper.__code__.co_freevars.index("func")]


@dataclass(frozen=True)
class ScopedSeams(EntrySeam):
    """Registers a context manager that applies other seams for a while. Those are checked now, with all the rest."""

    seams: Callable[[], Sequence[Seam]]

    @classmethod
    def listed_by(cls, registry: str, seams: Callable[[], Sequence[Seam]]) -> ScopedSeams:
        return cls(registry, becomes(lambda: applied(seams())), seams.__name__, seams)

    def check(self) -> None:
        super().check()
        _check_all(self.seams())


def becomes(ours: Any) -> Callable[[Any], Any]:
    """The `extend` of a seam that replaces its target outright."""
    return lambda _stock: ours


def apply_all(seams: Sequence[Seam]) -> Undo:
    """Applies every seam, or none. Returns the function that restores everything."""
    _check_all(seams)
    with contextlib.ExitStack() as stack:
        for seam in seams:
            stack.callback(seam.apply())
        return stack.pop_all().close


def _check_all(seams: Sequence[Seam]) -> None:
    for seam in seams:
        try:
            seam.check()
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise SeamError(
                f"etnpu cannot extend {seam.target} ({error}). Nothing was changed. Reinstall executorch and torch."
            ) from error


@contextlib.contextmanager
def applied(seams: Sequence[Seam]) -> Iterator[None]:
    undo = apply_all(seams)
    try:
        yield
    finally:
        undo()
