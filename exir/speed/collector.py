"""Makes the garbage collector run less often. Lowering allocates many objects, and most of them live on."""

import contextlib
import gc
from collections.abc import Iterator

# Dead graphs are cycles, so the collector must keep running or memory would grow with every pass.
_YOUNG_OBJECTS = 20_000


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    before = gc.get_threshold()
    if before[0]:  # Zero means that the user turned collection off.
        gc.set_threshold(max(before[0], _YOUNG_OBJECTS), *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
