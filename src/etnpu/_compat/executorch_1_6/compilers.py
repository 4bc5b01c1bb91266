"""Compiles delegates again whose graphs were edited."""

from collections.abc import Mapping, Sequence
from typing import Any

from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.lowered_backend_module import LoweredBackendModule

from etnpu.exir.graph.copies import copy_without_weights


def compile_again(delegates: Mapping[str, Sequence[LoweredBackendModule]]) -> None:
    """Gives each method's delegates, all of one backend, the code for their graphs as those are now."""
    delegates = {method: own for method, own in delegates.items() if own}
    programs = {m: [copy_without_weights(each.original_module) for each in own] for m, own in delegates.items()}
    specs = {method: [each.compile_specs for each in own] for method, own in delegates.items()}
    compiler = _compiler(next(iter(delegates.values()))[0].backend_id)
    for method, results in compiler.preprocess_multimethod(programs, specs).items():
        for delegate, result in zip(delegates[method], results, strict=True):
            delegate._processed_bytes = result.processed_bytes
            delegate._named_data_store_output = result.data_store_output
            delegate.meta = {
                **(delegate.meta or {}),
                "debug_handle_map": result.debug_handle_map,
                "_delegate_info_meta": result._delegate_info_meta,
            }


def _compiler(backend_id: str) -> Any:
    """exir finds a backend by its class's name."""
    return next(each for each in BackendDetails.__subclasses__() if each.__name__ == backend_id)
