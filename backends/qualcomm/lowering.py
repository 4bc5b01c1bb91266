"""Makes `QnnPartitioner` self-contained: exir's own entry point runs whatever QNN passes the caller did not."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.qualcomm._passes import ResolveDebugHandle
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.utils import qnn_manager_lifecycle as lifecycle
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etnpu.backends.qualcomm.memory_order import make_boundaries_contiguous
from etnpu.backends.transforms.utils import reserve_node_names
from etnpu.exir.passes.repair import repair
from etnpu.exir.program.lowering import Lower, by_method
from etnpu.exir.program.program_copy import copy_without_weights

_PREPARED = "etnpu_qnn_export_passes_ran"


def self_contained(stock: Lower) -> Lower:
    """Extends `to_edge_transform_and_lower`."""

    @functools.wraps(stock)
    def lower(*args: Any, **kwargs: Any) -> EdgeProgramManager:
        call = by_method(*args, **kwargs)
        qnn = {
            method: found
            for method in call["programs"]
            if (found := next((p for p in call["partitioner"].get(method, ()) if isinstance(p, QnnPartitioner)), None))
        }
        if not qnn:
            return stock(*args, **kwargs)

        programs = dict(call["programs"])
        passes = {method: _callers_passes(call["transform_passes"], method) for method in programs}
        for method, partitioner in qnn.items():
            if not _has_qnn_passes(passes[method]):
                programs[method], qnn_passes = _prepare(programs[method], partitioner)
                passes[method] += qnn_passes
        # QNN's passes make ops that are outside the edge dialect, and repair is what removes them.
        config = dataclasses.replace(call["compile_config"], _check_ir_validity=False)
        with _managers({method: partitioner.compiler_specs_snapshot for method, partitioner in qnn.items()}):
            edge = stock(**{**call, "programs": programs, "transform_passes": passes, "compile_config": config})
        for method in qnn:
            repair(edge.exported_program(method), _qnn_only_ops(), config)
            make_boundaries_contiguous(edge.exported_program(method))
        return edge

    return lower


def _qnn_only_ops() -> list[Any]:
    """What QNN's passes recompose into that no CPU runtime has."""
    return [torch.ops.qnn_custom.hadamard_transform.default, torch.ops.qnn_custom.space_to_depth.default]


def _callers_passes(transform_passes: Any, method: str) -> list[Any]:
    passes = transform_passes.get(method) if isinstance(transform_passes, dict) else transform_passes
    return list(getattr(passes, "passes", passes) or ())


def _has_qnn_passes(passes: list[Any]) -> bool:
    """Every list from `get_to_edge_transform_passes` has this pass, whatever its `passes_job`."""
    return any(isinstance(p, ResolveDebugHandle) for p in passes)


def _prepare(program: ExportedProgram, partitioner: QnnPartitioner) -> tuple[ExportedProgram, list[Any]]:
    """The program after QNN's export passes, and the edge passes for it."""
    manager = get_qnn_pass_manager_cls(partitioner.backend)()
    already_prepared = program.graph_module.meta.get(_PREPARED)
    program = copy_without_weights(program)
    if not already_prepared:
        program = manager.transform_for_export_pipeline(program)
    return program, manager.get_to_edge_transform_passes(
        program,
        compiler_specs=partitioner.compiler_specs_snapshot,
        skip_node_id_set=partitioner.skip_node_id_set,
        skip_node_op_set=partitioner.skip_node_op_set,
    )


def _managers(compiler_specs: dict[str, list[Any]]) -> contextlib.AbstractContextManager[Any]:
    active = getattr(lifecycle._current_qnn_managers, "active_registry", None)
    return contextlib.nullcontext() if active else lifecycle.QnnManagerContext(compiler_specs)


def marking_prepared(stock: Callable[..., ExportedProgram]) -> Callable[..., ExportedProgram]:
    """Extends `transform_for_export_pipeline`, so that `self_contained` never runs it a second time."""

    @functools.wraps(stock)
    def transform(*args: Any, **kwargs: Any) -> ExportedProgram:
        program = stock(*args, **kwargs)
        program.graph_module.meta[_PREPARED] = True
        return program

    return transform


def reserving_names(stock: Callable[[Any, GraphModule], GraphModule]) -> Callable[[Any, GraphModule], GraphModule]:
    """Extends `QnnPassManager._transform`."""

    def transform(manager: Any, graph_module: GraphModule) -> GraphModule:
        reserve_node_names(graph_module)
        return stock(manager, graph_module)

    return transform
