"""The options of `etnpu.install()`, as one frozen value."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol


@dataclasses.dataclass(frozen=True)
class Options:
    fold_constants: bool = True
    bfloat16_as_float16: bool = False  # Off, since bf16 has the wider range and only samples can check it.
    estimate: bool = False
    convert_state: bool = True
    # The time of HTP's compiler grows with the square of a graph's size, and beyond this it outweighs all else.
    max_delegate_ops: int = 6000
    max_delegate_bytes: int = 2**31  # Half of what an HTP context can hold, since it has more than weights.
    cache_dir: str | None = None
    probes_examples: bool = True  # Off in `etnpu.lower`, which probes all samples.
    disabled_speedups: frozenset[str] = frozenset()
    disabled_rules: frozenset[str] = frozenset()  # Each is gone with its fallback, as if it had never been written.


class HasOptions(Protocol):
    """A backend's `Target`, as shared passes see it."""

    @property
    def options(self) -> Options: ...


_in_force = Options()


def current() -> Options:
    return _in_force


def put_in_force(options: Options) -> None:
    global _in_force
    _in_force = options


@contextlib.contextmanager
def changed(**changes: Any) -> Iterator[None]:
    before = current()
    put_in_force(dataclasses.replace(before, **changes))
    try:
        yield
    finally:
        put_in_force(dataclasses.replace(current(), **{name: getattr(before, name) for name in changes}))
