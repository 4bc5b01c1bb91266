"""The seam that `etnpu.lower` applies for as long as it compiles."""

from collections.abc import Callable
from typing import Any

from executorch.exir.backend.backend_details import BackendDetails

from etnpu._compat.seam import Seam


def around_compiler(backend_id: str, extend: Callable[[Any], Any]) -> Seam:
    """exir finds a backend by its class's name, and hands it all partitions in one call."""
    backend = next(each for each in BackendDetails.__subclasses__() if each.__name__ == backend_id)
    return Seam(f"{backend.__module__}:{backend_id}.preprocess_multimethod", extend)
