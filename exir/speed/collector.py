"""Makes the garbage collector run less often. Lowering allocates many objects, and most of them live on."""

import contextlib
import gc
import sys
from collections.abc import Iterator

_YOUNG_OBJECTS = 20_000
# Each retrace leaves a dead graph, which is a cycle. The older generations must keep their pace, or those pile up.
_OLDER_COLLECTIONS = (1, 4)
# Between two collections of everything, the peak memory may grow by this factor, and by as much as a small model needs.
_MOST_GROWTH, _FREE_KILOBYTES = 1.1, 2**18
_peak_at_last_collection = 2**20  # A process of a gigabyte is mostly modules, which take half a second to walk.
_user_freezes = False


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    before = gc.get_threshold()
    if before[0]:  # Zero means that the user turned collection off.
        gc.set_threshold(max(before[0], _YOUNG_OBJECTS), *_OLDER_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextlib.contextmanager
def collecting_new_objects() -> Iterator[None]:
    """Fewer collections, which also pass over all that is older than the block, such as the imported modules.

    Older garbage, such as an earlier lowering's weights, is collected first if the process has grown since last time.
    """
    global _peak_at_last_collection, _user_freezes
    _user_freezes = _user_freezes or gc.get_freeze_count() > 0  # The count walks every frozen object.
    with fewer_collections(), contextlib.ExitStack() as stack:
        is_as_usual = gc.isenabled() and gc.get_threshold()[0] and not _user_freezes
        if is_as_usual and sys.platform != "win32":
            import resource

            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            if peak > _MOST_GROWTH * _peak_at_last_collection + _FREE_KILOBYTES:
                gc.collect()
                _peak_at_last_collection = peak
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield
