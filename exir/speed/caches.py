"""Takes finished lowerings out of the global caches that would keep their weights alive for ever."""

from __future__ import annotations

from executorch.exir.backend.utils import is_same_node
from executorch.exir.lowered_backend_module import LoweredBackendModule

from etnpu._compat.private.pt2e import forget_devices
from etnpu._compat.private.torch import FakeTensorMode


def release_programs() -> None:
    is_same_node.cache_clear()
    forget_devices()
    for call in [each for each in list(FakeTensorMode.cache) if LoweredBackendModule in map(type, each.key)]:
        FakeTensorMode.cache.pop(call, None)
