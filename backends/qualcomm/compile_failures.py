"""Finds the op for which HTP's compiler refuses a graph, leaves it on the CPU, and lowers again.

HTP checks ops one by one, and can still refuse them together. The op at fault is the last one of the shortest
prefix of the partition that does not compile, which bisection finds in a logarithmic number of compiles.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from executorch.backends.qualcomm.qnn_preprocess import QnnBackend
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu.backends.qualcomm import vendor_log
from etnpu.backends.qualcomm.cost.estimate import with_estimates
from etnpu.backends.qualcomm.target import Target
from etnpu.exir.backend.blame import is_our_bug
from etnpu.exir.backend.partition import tuple_producer
from etnpu.exir.backend.reasons import Cause, Reason, pin_to_cpu
from etnpu.exir.passes.repair import call_key
from etnpu.exir.program import options
from etnpu.exir.program.provenance import describe
from etnpu.exir.program.subprogram import extract
from etnpu.exir.program.weights import Stored

# After this many faults in one partition, or this many lowerings, all of what still fails goes to the CPU.
MAX_FAULTS = 8
MAX_ROUNDS = 4


@dataclass(frozen=True)
class Refusal:
    method: str
    node_names: list[str]
    compile_specs: list[Any]
    message: str


class CompileError(RuntimeError):
    def __init__(self, refusals: list[Refusal]) -> None:
        first = refusals[0]
        super().__init__(
            f"QNN failed to compile the partition of '{first.method}' from node '{first.node_names[0]}' to "
            f"'{first.node_names[-1]}': {first.message}. Lower with QnnPartitioner to leave the op at fault on the "
            "CPU, or name it in skip_node_id_set."
        )
        self.refusals = refusals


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
                refusals += [Refusal(method, names[method], specs[method][0], message) for method in group]
            else:
                for method in group:
                    results[method] += compiled[method]
        if refusals:
            raise CompileError(refusals)
        return results

    return preprocess


def for_its_target(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Extends `QnnBackend.preprocess`, which compiles one graph that no partitioner chose."""

    def preprocess(edge_program: ExportedProgram, compile_specs: list[Any]) -> Any:
        with Target.of(compile_specs).attached(edge_program.graph_module):
            return stock(edge_program, compile_specs)

    return preprocess


def with_retries(stock: Callable[..., EdgeProgramManager]) -> Callable[..., EdgeProgramManager]:
    """Extends `EdgeProgramManager.to_backend`."""

    @functools.wraps(stock)
    def to_backend(edge: EdgeProgramManager, partitioner: Any) -> EdgeProgramManager:
        pinned: dict[Node, dict[str, Any]] = {}
        try:
            for rounds_left in reversed(range(MAX_ROUNDS)):
                try:
                    return stock(edge, partitioner)
                except CompileError as error:
                    refusals = error.refusals
                for nodes, message in _blame(edge, refusals, give_up=not rounds_left):
                    pinned = {**{node: dict(node.meta) for node in nodes}, **pinned}
                    _leave_on_cpu(nodes, message)
            return stock(edge, partitioner)
        finally:
            for node, meta in pinned.items():  # `to_backend` leaves its caller's programs as they were.
                node.meta = meta

    return to_backend


def _blame(edge: EdgeProgramManager, refusals: list[Refusal], give_up: bool) -> list[tuple[list[Node], str]]:
    searches = {method: _Search(edge.exported_program(method)) for method in {r.method for r in refusals}}
    faults = [] if give_up else [fault for r in refusals for fault in searches[r.method].faults(r)]
    return faults or [(searches[r.method].nodes_of(r), r.message) for r in refusals]


def _leave_on_cpu(nodes: list[Node], message: str) -> None:
    for node in nodes:
        pin_to_cpu(node, Reason(Cause.COMPILE_FAILED, message))
    others = f" and {len(nodes) - 1} more ops" if len(nodes) > 1 else ""
    warnings.warn(f"HTP failed to compile {describe(nodes[0])}{others}, now left on the CPU: {message}", stacklevel=1)


class _Search:
    """Compiles parts of one method's partitions."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._is_weight = Stored.of(program).is_weight
        self._nodes = {node.name: node for node in program.graph.nodes}
        self._order = {node: i for i, node in enumerate(program.graph.nodes)}

    def nodes_of(self, refusal: Refusal) -> list[Node]:
        return sorted((self._nodes[n] for n in refusal.node_names if n in self._nodes), key=self._order.__getitem__)

    def faults(self, refusal: Refusal) -> Iterator[tuple[list[Node], str]]:
        """The ops at fault, each kind with HTP's message."""
        members = set(self.nodes_of(refusal))
        constants: set[Node] = set()  # A constant that a CPU op made is an input like any other.
        for node in self.nodes_of(refusal):
            if all(n in constants or self._is_weight(n) for n in node.all_input_nodes):
                constants.add(node)
        rest = [n for n in self.nodes_of(refusal) if n not in constants and not tuple_producer(n)]

        @functools.cache
        def failure(*ops: Node) -> str:
            piece = self._piece(ops, constants, members)
            return _failure(piece, refusal.compile_specs)

        for _ in range(MAX_FAULTS):
            if not rest or not failure(*rest):
                return
            at = bisect.bisect_left(range(len(rest) - 1), True, key=lambda i: bool(failure(*rest[: i + 1])))
            culprit, message = rest[at], failure(*rest[: at + 1])
            # An op that fails alone fails in every layer, so its twins need no search of their own.
            twins = {n for n in rest[at:] if call_key(n) == call_key(culprit)} if failure(culprit) else {culprit}
            yield [n for n in rest[at:] if n in twins], message
            rest = [n for n in rest[at:] if n not in twins]
        if rest and failure(*rest):
            yield rest, failure(*rest)

    def _piece(self, ops: tuple[Node, ...], constants: set[Node], members: set[Node]) -> ExportedProgram:
        """The ops as a program, with their getitems and the constant-only nodes that they read."""
        nodes = {*ops, *(user for op in ops for user in op.users if tuple_producer(user) and user in members)}
        pending = list(ops)
        while pending:
            needed = [n for n in pending.pop().all_input_nodes if n in constants and n not in nodes]
            nodes.update(needed)
            pending += needed
        ordered = sorted(nodes, key=self._order.__getitem__)
        outputs = [n for n in ordered if n not in constants and not nodes.issuperset(n.users)]
        return extract(self._program, ordered, outputs, self._is_weight)


def _failure(program: ExportedProgram, compile_specs: list[Any]) -> str:
    """HTP's message, or nothing if the program compiles. The vendor's log of a mere trial is dropped."""
    try:
        with vendor_log.capture(), options.changed(estimate=False):
            QnnBackend.preprocess_multimethod({"forward": [program]}, {"forward": [compile_specs]})
    except CompileError as error:
        return error.refusals[0].message
    return ""


def _attempt(compile_graphs: Callable[[], Any]) -> tuple[Any, str]:
    """The result, or None and the reason for the failure."""
    log = vendor_log.VendorLog()
    try:
        with vendor_log.capture() as log:
            return compile_graphs(), ""
    except (MemoryError, OSError, Warning):  # not the graph's fault
        raise
    except Exception as error:
        if is_our_bug(error):
            raise
        return None, log.first_errors() or f"{type(error).__name__}: {error}"
    finally:
        sys.stderr.write(log.text)
