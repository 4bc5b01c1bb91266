"""Compiles partitions for QNN, and says which of them it refuses, and why."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import signal
import sys
from collections.abc import Callable
from typing import Any

from executorch.backends.qualcomm.qnn_preprocess import QnnBackend
from torch.export import ExportedProgram

from etnpu.backends.qualcomm.cost.estimate import with_estimates
from etnpu.backends.qualcomm.cost.profile import is_listening
from etnpu.backends.qualcomm.utils import vendor_log
from etnpu.backends.qualcomm.utils.target import Target
from etnpu.exir import options
from etnpu.exir.backend.apart import Crash, apart
from etnpu.exir.backend.blame import is_our_bug
from etnpu.exir.backend.refusals import CompileError, Compiler, Refusal

Compile = Callable[..., bytes]


def partition_by_partition(stock: Callable[..., dict[str, list[Any]]]) -> Callable[..., dict[str, list[Any]]]:
    """Extends `QnnBackend.preprocess_multimethod` to name every partition that fails.

    The i-th partitions of all methods still share a context, but methods can now differ in how many they have.
    """

    def preprocess(edge_programs: dict[str, list[ExportedProgram]], compile_specs: dict[str, list[Any]]) -> Any:
        results: dict[str, list[Any]] = {method: [] for method in edge_programs}
        refusals = []
        for i in range(max(map(len, edge_programs.values()))):
            group = {method: programs[i : i + 1] for method, programs in edge_programs.items() if programs[i:]}
            specs = {method: [compile_specs[method][i]] for method in group}
            # The names first: preprocessing edits the graphs.
            names = {m: [n.name for n in p.graph.nodes if n.op == "call_function"] for m, (p,) in group.items()}
            with contextlib.ExitStack() as stack:
                for method, (program,) in group.items():
                    stack.enter_context(Target.of(specs[method][0]).attached(program.graph_module))
                compiled, message = _attempt(functools.partial(with_estimates(stock), group, specs))
            if compiled is None:
                refusals += [
                    Refusal(method, names[method], specs[method][0], message, HTP_COMPILER) for method in group
                ]
            else:
                for method in group:
                    results[method] += compiled[method]
        if refusals:
            raise CompileError(_explained(refusals[0]), refusals)
        return results

    return preprocess


def outliving_crashes(stock: Callable[[Any], Compile]) -> Callable[[Any], Compile]:
    """Extends `QnnBackend._get_compile_func`. The native compile runs in a child, so that a crash is a refusal."""

    def for_manager(manager: Any) -> Compile:
        compile_graphs = stock(manager)

        if options.current().outlives_crashes or is_listening():
            return compile_graphs  # `etnpu.lower` is in a child already, and a profile would not come back from one.
        return lambda *graphs: apart(functools.partial(_quietly, compile_graphs, *graphs))

    return for_manager


def _quietly(compile_graphs: Compile, *graphs: Any) -> bytes:
    faulthandler.disable()  # It would print a fatal error for each crash that is outlived.
    return bytes(compile_graphs(*graphs))


def for_its_target(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Extends `QnnBackend.preprocess`, which compiles one graph that no partitioner chose."""

    def preprocess(edge_program: ExportedProgram, compile_specs: list[Any]) -> Any:
        with Target.of(compile_specs).attached(edge_program.graph_module):
            return stock(edge_program, compile_specs)

    return preprocess


def _explained(first: Refusal) -> str:
    return (
        f"QNN failed to compile the partition of '{first.method}' from node '{first.node_names[0]}' to "
        f"'{first.node_names[-1]}': {first.message}. Lower with QnnPartitioner to leave the op at fault on the "
        "CPU, or name it in skip_node_id_set."
    )


def _failure(program: ExportedProgram, compile_specs: list[Any]) -> str:
    """HTP's message, or nothing if the program compiles. The vendor's log of a mere trial is dropped."""
    try:
        with vendor_log.capture(), options.changed(estimate=False):
            QnnBackend.preprocess_multimethod({"forward": [program]}, {"forward": [compile_specs]})
    except CompileError as error:
        return error.refusals[0].message
    return ""


HTP_COMPILER = Compiler("HTP", _failure)


def _attempt(compile_graphs: Callable[[], Any]) -> tuple[Any, str]:
    """The result, or None and the reason for the failure."""
    log = vendor_log.VendorLog()
    try:
        with vendor_log.capture() as log:
            return compile_graphs(), ""
    except Crash as crash:
        if crash.exit_code == -signal.SIGKILL:  # The system's doing, for lack of memory.
            raise
        return None, f"the compiler crashed ({crash})"
    except (MemoryError, OSError, Warning):  # not the graph's fault
        raise
    except Exception as error:
        if is_our_bug(error):
            raise
        return None, log.first_errors() or f"{type(error).__name__}: {error}"
    finally:
        sys.stderr.write(log.text)
