"""The speed-ups by name."""

from etnpu.exir.speed.carving import local_carving
from etnpu.exir.speed.collector import fewer_collections
from etnpu.exir.speed.decomposition import templated_decomposition
from etnpu.exir.speed.deferred_code import deferred_code
from etnpu.exir.speed.delegate_insertion import batched_insertion
from etnpu.exir.speed.functionalization import templated_functionalization
from etnpu.exir.speed.idle_passes import skipped_idle_passes
from etnpu.exir.speed.op_registry import one_registry_scan
from etnpu.exir.speed.retrace import remembered_retrace
from etnpu.exir.speed.scope import Speedups
from etnpu.exir.speed.signature_cache import signature_cache
from etnpu.exir.speed.unlifting import direct_unlifting

SPEEDUPS: Speedups = {
    "fewer_collections": fewer_collections,
    "deferred_code": deferred_code,
    "signature_cache": signature_cache,
    "one_registry_scan": one_registry_scan,
    "direct_unlifting": direct_unlifting,
    "templated_decomposition": templated_decomposition,
    "templated_functionalization": templated_functionalization,
    "skipped_idle_passes": skipped_idle_passes,
    "remembered_retrace": remembered_retrace,
    "local_carving": local_carving,
    "batched_insertion": batched_insertion,
}
