"""Makes `QnnPartitioner` self-contained: exir's own entry point runs whatever QNN passes the caller did not."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.utils import qnn_manager_lifecycle as lifecycle
from executorch.exir import EdgeCompileConfig
from torch.export import ExportedProgram

from etnpu._compat.private.exir import checks_dialect
from etnpu._compat.private.qualcomm import CURRENT_MANAGERS, ResolveDebugHandle, get_qnn_pass_manager_cls
from etnpu.backends.qualcomm._passes.pass_manager import is_prepared
from etnpu.exir.backend.lowering import Lowering
from etnpu.exir.graph.copies import copy_without_weights


def with_qnn_passes(call: Lowering, methods: Mapping[str, QnnPartitioner]) -> Lowering:
    programs = dict(call.programs)
    passes = {method: list(getattr(own := call.passes_of(method), "passes", own)) for method in programs}
    for method, partitioner in methods.items():
        if not _has_qnn_passes(passes[method]):
            programs[method], qnn_passes = _prepare(programs[method], partitioner)
            passes[method] += qnn_passes
    return dataclasses.replace(call, programs=programs, transform_passes=passes)


def without_dialect_check(call: Lowering) -> Lowering:
    """QNN's passes make ops that are outside the edge dialect, and repair is what removes them."""
    if call.compile_config is not None and checks_dialect(call.compile_config):
        warnings.warn(
            "compile_config has _check_ir_validity=True, which is ignored: QNN's passes make ops outside the edge "
            "dialect. Pass EdgeCompileConfig(_check_ir_validity=False).",
            stacklevel=1,
        )
    config = dataclasses.replace(call.compile_config or EdgeCompileConfig(), _check_ir_validity=False)
    return dataclasses.replace(call, compile_config=config)


def compiler_session(compiler_specs: dict[str, list[Any]]) -> contextlib.AbstractContextManager[Any]:
    active = getattr(CURRENT_MANAGERS, "active_registry", None)
    return contextlib.nullcontext() if active else lifecycle.QnnManagerContext(compiler_specs)


def _has_qnn_passes(passes: list[Any]) -> bool:
    """Every list from `get_to_edge_transform_passes` has this pass, whatever its `passes_job`."""
    return any(isinstance(p, ResolveDebugHandle) for p in passes)


def _prepare(program: ExportedProgram, partitioner: QnnPartitioner) -> tuple[ExportedProgram, list[Any]]:
    """The program after QNN's export passes, and the edge passes for it."""
    manager = get_qnn_pass_manager_cls(partitioner.backend)()
    already_prepared = is_prepared(program)
    program = copy_without_weights(program)
    if not already_prepared:
        program = manager.transform_for_export_pipeline(program)
    return program, manager.get_to_edge_transform_passes(
        program,
        compiler_specs=partitioner.compiler_specs_snapshot,
        skip_node_id_set=partitioner.skip_node_id_set,
        skip_node_op_set=partitioner.skip_node_op_set,
    )
