"""The span of one lowering call, which is as long as any speed-up lasts.

A speed-up is a named context manager. The outermost call into ExecuTorch enters them all and leaves them on return
or on an exception, so torch and the garbage collector are as they were between calls.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from etnpu.exir.speed.deferred_code import generate_pending_code

Speedups = Mapping[str, Callable[[], contextlib.AbstractContextManager[Any]]]

# Speed-ups change classes, which threads share, so lowering calls take turns.
_turn = threading.RLock()
_unavailable: set[str] = set()


@contextlib.contextmanager
def disabled(*names: str) -> Iterator[None]:
    """Lowering calls that start in this block run without the named speed-ups."""
    with _turn:
        added = set(names) - _unavailable
        _unavailable.update(added)
        try:
            yield
        finally:
            _unavailable.difference_update(added)


def sped_up(speedups: Speedups) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a function run with each of `speedups` that is neither disabled nor already in force."""

    def extend(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _turn, contextlib.ExitStack() as stack:
                is_outermost = "deferred_code" not in _unavailable
                for name, speedup in speedups.items():
                    if name not in _unavailable:
                        stack.enter_context(disabled(name))  # Nested calls must not enter it again.
                        stack.enter_context(speedup())
                result = stock(*args, **kwargs)
                if is_outermost:
                    generate_pending_code(result, *args)
                return result

        return call

    return extend
