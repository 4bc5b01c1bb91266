"""Makes the garbage collector run less often. Lowering allocates many objects, and most of them live on."""

import contextlib
import gc
from collections.abc import Iterator

_YOUNG_OBJECTS = 20_000
# Each retrace leaves a dead graph, which is a cycle. The older generations must keep their pace, or those pile up.
_OLDER_COLLECTIONS = (1, 4)


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    before = gc.get_threshold()
    if before[0]:  # Zero means that the user turned collection off.
        gc.set_threshold(max(before[0], _YOUNG_OBJECTS), *_OLDER_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
