"""The span of one lowering call, which is as long as any speed-up lasts.

A speed-up is a named context manager. The outermost call into ExecuTorch enters them all and leaves them on return
or on an exception, so torch and the garbage collector are as they were between calls.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

from etnpu.exir import options
from etnpu.exir.speed.caches import release_programs
from etnpu.exir.speed.deferred_code import generate_pending_code

# Filled while etnpu is installed.
AVAILABLE: dict[str, Callable[[], contextlib.AbstractContextManager[Any]]] = {}

# Speed-ups change classes, which threads share, so lowering calls take turns.
_turn = threading.RLock()
_in_force: dict[str, tuple[int, contextlib.ExitStack]] = {}  # with the thread that entered each


def turn() -> contextlib.AbstractContextManager[Any]:
    """Keeps other threads from lowering for a block."""
    return _turn


def sped_up(names: Iterable[str]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a function run with each of the named speed-ups that is neither disabled nor already in force."""

    def extend(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _turn, contextlib.ExitStack() as stack:
                if not _in_force:
                    stack.callback(release_programs)
                unwanted = options.current().disabled_speedups.union(_in_force)
                entered = [name for name in dict.fromkeys(names) if name in AVAILABLE and name not in unwanted]
                for name in entered:
                    stack.enter_context(_entered(name))
                result = stock(*args, **kwargs)
                if "deferred_code" in entered:
                    generate_pending_code(result, *args)
                return result

        return call

    return extend


def _entered(name: str) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    stack.enter_context(AVAILABLE[name]())
    _in_force[name] = threading.get_ident(), stack
    stack.callback(_in_force.pop, name)
    return stack


def _end_the_turn_of_lost_threads() -> None:
    """A fork keeps one thread. Another one that was lowering would hold its turn and its speed-ups for ever."""
    global _turn
    _turn = threading.RLock()
    for thread, stack in reversed(list(_in_force.values())):
        if thread != threading.get_ident():
            stack.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_the_turn_of_lost_threads)
