"""Finds the op for which a backend's compiler refuses a graph, leaves it on the CPU, and lowers again.

A backend checks ops one by one, and can still refuse them later. The op at fault is the last one of the shortest
prefix of the partition that does not compile, which bisection finds in a logarithmic number of compiles.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu.exir.backend.resplit import find_regions
from etnpu.exir.graph.kinds import is_dequantize, is_quantize
from etnpu.exir.graph.op import call_key
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.reasons import Cause, Reason, pin_to_cpu
from etnpu.exir.graph.stored import Stored
from etnpu.exir.graph.subprogram import extract
from etnpu.exir.partition import tuple_producer

Unit = tuple[Node, ...]

# After this many faults in one partition, or this many lowerings, all of what still fails goes to the CPU.
MAX_FAULTS = 8
MAX_ROUNDS = 4


def _passes_a_tuple(source: Node, user: Node) -> bool:
    return tuple_producer(user) is source


@dataclass(frozen=True)
class Compiler:
    """It must pickle, since a refusal can come from a child process."""

    name: str
    failure: Callable[[ExportedProgram, list[Any]], str]  # Its message for a program and specs, or nothing.
    # Whether an edge, given as source and user, cannot be cut.
    is_inseparable: Callable[[Node, Node], bool] = _passes_a_tuple


@dataclass(frozen=True)
class Refusal:
    method: str
    node_names: list[str]
    compile_specs: list[Any]
    message: str
    compiler: Compiler


class CompileError(RuntimeError):
    def __init__(self, message: str, refusals: list[Refusal]) -> None:
        super().__init__(message)
        self.refusals = refusals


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
                    _leave_on_cpu(nodes, message, refusals[0].compiler)
            return stock(edge, partitioner)
        finally:
            for node, meta in pinned.items():  # `to_backend` leaves its caller's programs as they were.
                node.meta = meta

    return to_backend


def _blame(edge: EdgeProgramManager, refusals: list[Refusal], give_up: bool) -> list[tuple[list[Node], str]]:
    searches = {method: _Search(edge.exported_program(method)) for method in {r.method for r in refusals}}
    faults = [] if give_up else [fault for r in refusals for fault in searches[r.method].faults(r)]
    return faults or [(searches[r.method].nodes_of(r), r.message) for r in refusals]


def _leave_on_cpu(nodes: list[Node], message: str, compiler: Compiler) -> None:
    for node in nodes:
        pin_to_cpu(node, Reason(Cause.COMPILE_FAILED, message))
    others = f" and {len(nodes) - 1} more ops" if len(nodes) > 1 else ""
    what = f"{describe(nodes[0])}{others}"
    warnings.warn(f"{compiler.name} failed to compile {what}, now left on the CPU: {message}", stacklevel=1)


class _Search:
    """Compiles parts of one method's partitions. An op goes with the nodes that cannot be cut from it."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._is_weight = Stored.of(program).is_weight
        self._nodes = {node.name: node for node in program.graph.nodes}
        self._order = {node: i for i, node in enumerate(program.graph.nodes)}

    def nodes_of(self, refusal: Refusal) -> list[Node]:
        return self._in_order(self._nodes[n] for n in refusal.node_names if n in self._nodes)

    def faults(self, refusal: Refusal) -> Iterator[tuple[list[Node], str]]:
        """The ops at fault, each kind with the compiler's message."""
        constants: set[Node] = set()  # A constant that a CPU op made is an input like any other.
        for node in self.nodes_of(refusal):
            if all(n in constants or self._is_weight(n) for n in node.all_input_nodes):
                constants.add(node)
        regions = find_regions(
            (n for n in self.nodes_of(refusal) if n not in constants), refusal.compiler.is_inseparable
        )
        rest = sorted((tuple(self._in_order(each)) for each in regions), key=lambda unit: self._order[_ops(unit)[0]])

        @functools.cache
        def failure(*units: Unit) -> str:
            return refusal.compiler.failure(self._piece(units, constants), refusal.compile_specs)

        for _ in range(MAX_FAULTS):
            if not rest or not failure(*rest):
                return
            at = bisect.bisect_left(range(len(rest) - 1), True, key=lambda i: bool(failure(*rest[: i + 1])))
            culprit, message = rest[at], failure(*rest[: at + 1])
            # An op that fails alone fails in every layer, so its twins need no search of their own.
            twins = [unit for unit in rest[at:] if _calls(unit) == _calls(culprit)] if failure(culprit) else [culprit]
            yield _ops(*twins), message
            rest = [unit for unit in rest[at:] if unit not in twins]
        if rest and failure(*rest):
            yield _ops(*rest), failure(*rest)

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._order.__getitem__)

    def _piece(self, units: tuple[Unit, ...], constants: set[Node]) -> ExportedProgram:
        """The units as a program, with the constant-only nodes that they read."""
        nodes = set(itertools.chain(*units))
        pending = list(nodes)
        while pending:
            needed = [n for n in pending.pop().all_input_nodes if n in constants and n not in nodes]
            nodes.update(needed)
            pending += needed
        ordered = self._in_order(nodes)
        outputs = [n for n in ordered if n not in constants and not nodes.issuperset(n.users)]
        return extract(self._program, ordered, outputs, self._is_weight)


def _ops(*units: Unit) -> list[Node]:
    """Those of the nodes that do more than unpack or convert a value, if there are any."""
    nodes = list(itertools.chain(*units))
    return [n for n in nodes if not (tuple_producer(n) or is_quantize(n) or is_dequantize(n))] or nodes


def _calls(unit: Unit) -> list[Hashable]:
    return list(map(call_key, _ops(unit)))
