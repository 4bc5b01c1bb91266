"""Compiles delegates whose graphs were edited after partitioning."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.lowered_backend_module import LoweredBackendModule

from etnpu._compat.private.exir import delegate_info_of, set_named_data, set_processed_bytes
from etnpu.exir.graph.copies import copy_without_weights

_is_put_off = contextvars.ContextVar("is_put_off", default=False)


@contextlib.contextmanager
def putting_off() -> Iterator[None]:
    """In this block, a backend that asks `is_put_off` leaves its delegates without code, for `compile_again`."""
    token = _is_put_off.set(True)
    try:
        yield
    finally:
        _is_put_off.reset(token)


def is_put_off() -> bool:
    return _is_put_off.get()


def compile_again(delegates: Mapping[str, Sequence[LoweredBackendModule]]) -> None:
    """Gives each method's delegates, all of one backend, the code for their graphs as those are now."""
    delegates = {method: own for method, own in delegates.items() if own}
    if not delegates:
        return
    programs = {m: [copy_without_weights(each.original_module) for each in own] for m, own in delegates.items()}
    specs = {method: [each.compile_specs for each in own] for method, own in delegates.items()}
    compiler = _compiler(next(iter(delegates.values()))[0].backend_id)
    for method, results in compiler.preprocess_multimethod(programs, specs).items():
        for delegate, result in zip(delegates[method], results, strict=True):
            set_processed_bytes(delegate, result.processed_bytes)
            set_named_data(delegate, result.data_store_output)
            delegate.meta = {
                **(delegate.meta or {}),
                "debug_handle_map": result.debug_handle_map,
                "_delegate_info_meta": delegate_info_of(result),
            }


def _compiler(backend_id: str) -> Any:
    """exir finds a backend by its class's name."""
    return next(each for each in BackendDetails.__subclasses__() if each.__name__ == backend_id)
