"""Which ops ExecuTorch's runtime can run on the CPU."""

from __future__ import annotations

import functools
import importlib

from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge

from etnpu._compat.private.torch import OpOverload, schema_of


@functools.cache
def has_cpu_kernel(op: OpOverload) -> bool:
    """Size arithmetic, asserts and in-place ops count: the emitter or the runtime has its own forms of those."""
    returns_tensors = any("Tensor" in str(result.type) for result in schema_of(op).returns)
    if not returns_tensors or schema_of(op).is_mutable:
        return True
    kernels = _registered_kernels()
    try:
        out_variant = schema_of(aten_to_edge(op).to_out_variant())
    except RuntimeError:
        return False
    return f"{out_variant.name}.{out_variant.overload_name}" in kernels


@functools.cache
def _registered_kernels() -> frozenset[str]:
    # `to_executorch` needs the out variants that this registers as soon as one Q or DQ is on the CPU.
    importlib.import_module("executorch.kernels.quantized")
    runtime = importlib.import_module("executorch.runtime").Runtime.get()
    return frozenset(runtime.operator_registry.operator_names)
