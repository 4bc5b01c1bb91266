"""The names of the speed-ups that serve every backend."""

SPEEDUPS = (
    "fewer_collections",
    "deferred_code",
    "signature_cache",
    "one_registry_scan",
    "direct_unlifting",
    "templated_decomposition",
    "templated_functionalization",
    "skipped_idle_passes",
    "remembered_retrace",
    "remembered_fakes",
    "quick_lookups",
    "local_carving",
    "batched_insertion",
)
