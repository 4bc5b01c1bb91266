"""Confines a replacement to certain calls, for functions whose other callers must get the original."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

Function = Callable[..., Any]
State = TypeVar("State")


class Gate(Generic[State]):
    def __init__(self) -> None:
        self._state: State | None = None

    @contextlib.contextmanager
    def holding(self, state: State | None) -> Iterator[None]:
        """Opens the gate for a block, or with None, closes it."""
        before, self._state = self._state, state
        try:
            yield
        finally:
            self._state = before

    def guard(self, replacement: Function) -> Callable[[Function], Function]:
        """Extends a function. While the gate is open, `replacement(state, stock, ...)` takes its calls."""

        def extend(stock: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if self._state is None:
                    return stock(*args, **kwargs)
                return replacement(self._state, stock, *args, **kwargs)

            return call

        return extend
