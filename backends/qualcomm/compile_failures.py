"""Compiles partitions for QNN, and says which of them it refuses, and why."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from executorch.backends.qualcomm.qnn_preprocess import QnnBackend
from executorch.exir.backend.backend_details import PreprocessResult
from torch.export import ExportedProgram

from etnpu._compat.private.exir import delegate_info_of, set_delegate_info
from etnpu.backends.qualcomm.cost.estimate import with_estimates
from etnpu.backends.qualcomm.cost.profile import apart_but_heard
from etnpu.backends.qualcomm.utils import vendor_log
from etnpu.backends.qualcomm.utils.target import Target, trial
from etnpu.exir.backend import output
from etnpu.exir.backend.compiling import is_put_off
from etnpu.exir.backend.estimate import Culprit, Estimate
from etnpu.exir.backend.refusals import CompileError, Compiler, Refusal, failure_of
from etnpu.exir.backend.remembered import remembered
from etnpu.exir.graph.reasons import Reason

Compile = Callable[..., bytes]


def partition_by_partition(stock: Callable[..., dict[str, list[Any]]]) -> Callable[..., dict[str, list[Any]]]:
    """Extends `QnnBackend.preprocess_multimethod` to name every partition that fails.

    The i-th partitions of all methods still share a context, but methods can now differ in how many they have.
    """

    def preprocess(edge_programs: dict[str, list[ExportedProgram]], compile_specs: dict[str, list[Any]]) -> Any:
        if is_put_off():
            return {method: [PreprocessResult(b"", {}) for _ in own] for method, own in edge_programs.items()}
        results: dict[str, list[Any]] = {method: [] for method in edge_programs}
        refusals = []
        for i in range(max(map(len, edge_programs.values()))):
            group = {method: programs[i : i + 1] for method, programs in edge_programs.items() if programs[i:]}
            specs = {method: [compile_specs[method][i]] for method in group}
            # The names first: preprocessing edits the graphs.
            names = {m: [n.name for n in p.graph.nodes if n.op == "call_function"] for m, (p,) in group.items()}
            with contextlib.ExitStack() as stack:
                for method, (program,) in group.items():
                    stack.enter_context((target := Target.of(specs[method][0])).attached(program.graph_module))
                compile_group = with_estimates(stock) if target.options.estimate else stock
                compiled = _attempt(functools.partial(_remembering(compile_group, target), group, specs))
            for method in group:
                if isinstance(compiled, Reason):
                    refusals.append(Refusal(method, names[method], specs[method][0], compiled, HTP_COMPILER))
                else:
                    results[method] += compiled[method]
        if refusals:
            raise CompileError(_explained(refusals[0]), refusals)
        return results

    return preprocess


def _remembering(compile_group: Callable[..., Any], target: Target) -> Callable[..., Any]:
    def plain(result: PreprocessResult) -> tuple[Any, ...]:
        code, estimate = np.frombuffer(result.processed_bytes, np.uint8), delegate_info_of(result)
        return torch.tensor(code), result.debug_handle_map, estimate and dataclasses.asdict(estimate)

    def restored(code: torch.Tensor, handles: Any, fields: Any) -> PreprocessResult:
        result = PreprocessResult(code.numpy().tobytes(), handles)
        culprits = tuple(Culprit(**each) for each in fields["culprits"]) if fields else ()
        set_delegate_info(result, fields and Estimate(**{**fields, "culprits": culprits}))
        return result

    def compile_once(*given: Any) -> dict[str, list[PreprocessResult]]:
        found = remembered(
            "code",
            (given, target.qnn_version, target.options.estimate),
            lambda: {method: plain(result) for method, (result,) in compile_group(*given).items()},
        )
        return {method: [restored(*each)] for method, each in found.items()}

    return compile_once if target.options.cache_dir else compile_group


def outliving_crashes(stock: Callable[[Any], Compile]) -> Callable[[Any], Compile]:
    """Extends `QnnBackend._get_compile_func` and its like for several SoCs, so that a crash is a refusal."""
    return lambda managers: functools.partial(apart_but_heard, stock(managers))


def for_its_target(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Extends `QnnBackend.preprocess`, which compiles one graph that no partitioner chose."""

    def preprocess(edge_program: ExportedProgram, compile_specs: list[Any]) -> Any:
        with Target.of(compile_specs).attached(edge_program.graph_module):
            return stock(edge_program, compile_specs)

    return preprocess


def _explained(first: Refusal) -> str:
    return (
        f"QNN failed to compile the partition of '{first.method}' from node '{first.node_names[0]}' to "
        f"'{first.node_names[-1]}': {first.reason.detail}. Lower with QnnPartitioner to leave the op at fault on the "
        "CPU, or name it in skip_node_id_set."
    )


def _failure(program: ExportedProgram, compile_specs: list[Any]) -> Reason | None:
    try:
        with trial():
            QnnBackend.preprocess_multimethod({"forward": [program]}, {"forward": [compile_specs]})
    except CompileError as error:
        return error.refusals[0].reason
    return None


HTP_COMPILER = Compiler("HTP", _failure)


def _attempt(compile_graphs: Callable[[], Any]) -> Any:
    """The result, or the `Reason` for the failure."""
    log = output.Output()
    try:
        with output.captured() as log:
            return compile_graphs()
    except Exception as error:
        return failure_of(error, vendor_log.first_errors(log.text))
    finally:
        output.show(log.text)
