"""Finds the op for which a backend's compiler refuses a graph or crashes, leaves it on the CPU, and lowers again.

A backend checks ops one by one, and can still fail on them later.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.private.exir import programs_of
from etnpu._errors import CompilerCrashError, is_lack_of_memory
from etnpu.exir.backend.apart import Crash
from etnpu.exir.backend.blame import is_our_bug
from etnpu.exir.backend.faults import MAX_FAULTS, Exile, culprits, current_exiles, retrying
from etnpu.exir.backend.resplit import find_regions
from etnpu.exir.graph.kinds import is_dequantize, is_quantize
from etnpu.exir.graph.op import call_key
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.reasons import Cause, Reason
from etnpu.exir.graph.stored import Stored
from etnpu.exir.graph.subprogram import extract
from etnpu.exir.partition import tuple_producer

Unit = tuple[Node, ...]


def _passes_a_tuple(source: Node, user: Node) -> bool:
    return tuple_producer(user) is source


@dataclass(frozen=True)
class Compiler:
    name: str
    failure: Callable[[ExportedProgram, list[Any]], Reason | None]  # on a program and specs
    # Whether an edge, given as source and user, cannot be cut.
    is_inseparable: Callable[[Node, Node], bool] = _passes_a_tuple


@dataclass(frozen=True)
class Refusal:
    method: str
    node_names: list[str]
    compile_specs: list[Any]
    reason: Reason
    compiler: Compiler


class CompileError(RuntimeError):
    def __init__(self, message: str, refusals: list[Refusal]) -> None:
        super().__init__(message)
        self.refusals = refusals


def failure_of(error: Exception, said: str = "") -> Reason:
    """What a compiler's `error` says of the graph. Raises it if it is not the graph's fault."""
    if isinstance(error, Crash):
        return Reason(Cause.CRASH, f"the compiler crashed ({error})")
    if isinstance(error, OSError | Warning) or is_lack_of_memory(error) or is_our_bug(error):
        raise error
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    text = str(cause).partition("While executing")[0].strip()
    return Reason(Cause.COMPILE_FAILED, said or f"{type(cause).__name__}: {text}")


def with_retries(stock: Callable[..., EdgeProgramManager]) -> Callable[..., EdgeProgramManager]:
    """Extends `EdgeProgramManager.to_backend`."""

    @functools.wraps(stock)
    def to_backend(edge: EdgeProgramManager, partitioner: Any) -> EdgeProgramManager:
        exiles, programs = current_exiles(), programs_of(edge)

        def attempt() -> EdgeProgramManager:
            with exiles.pinned(programs):
                return stock(edge, partitioner)

        def mend(error: CompileError, gives_up: bool) -> bool:
            searches = [_Search(programs[refusal.method], refusal) for refusal in error.refusals]
            found = [] if gives_up else [(each.method, exile) for each in searches for exile in each.exiles()]
            added = [exiles.add(*pair) for pair in found or [(each.method, each.whole()) for each in searches]]
            return any(added)

        return retrying(attempt, CompileError, mend)

    return to_backend


class _Search:
    """Compiles parts of one partition. An op goes with the nodes that cannot be cut from it."""

    def __init__(self, program: ExportedProgram, refusal: Refusal) -> None:
        self.method, self._program, self._refusal = refusal.method, program, refusal
        self._is_weight = Stored.of(program).is_weight
        self._order = {node: i for i, node in enumerate(program.graph.nodes)}
        names = set(refusal.node_names)
        self._nodes = [node for node in program.graph.nodes if node.name in names]

    def exiles(self) -> list[Exile]:
        compiler = self._refusal.compiler
        constants: set[Node] = set()  # A constant that a CPU op made is an input like any other.
        for node in self._nodes:
            if all(n in constants or self._is_weight(n) for n in node.all_input_nodes):
                constants.add(node)
        regions = find_regions((n for n in self._nodes if n not in constants), compiler.is_inseparable)
        units = sorted((tuple(self._in_order(each)) for each in regions), key=lambda unit: self._order[_ops(unit)[0]])

        def trial(some: tuple[Unit, ...]) -> Reason | None:
            return compiler.failure(self._piece(some, constants), self._refusal.compile_specs)

        found = list(culprits(units, trial, lambda unit: tuple(map(call_key, _ops(unit)))))
        blamed = {unit for each in found for unit in each.units}
        if blamed.issuperset(units[:MAX_FAULTS]) and len({_ops(unit)[0].target for unit in blamed}) > 1:
            return []  # The compiler takes nothing, and no one op is to blame.
        return [self._exile(_ops(*each.units), each.failure) for each in found]

    def whole(self) -> Exile:
        """A crash that no op explains may be the machine's fault, which a file for the CPU would only hide."""
        if self._refusal.reason.cause == Cause.CRASH:
            raise CompilerCrashError(
                f"While compiling '{self.method}' for {self._refusal.compiler.name}, {self._refusal.reason.detail}, "
                "and no one op is to blame. Check that there is enough memory, and that the compiler is intact."
            )
        return self._exile(self._nodes, self._refusal.reason)

    def _exile(self, nodes: list[Node], reason: Reason) -> Exile:
        what = describe(nodes[0]) + f" and {len(nodes) - 1} more ops" * (len(nodes) > 1)
        note = f"{self._refusal.compiler.name} failed to compile {what}, now left on the CPU: {reason.detail}"
        return Exile(nodes, reason, note, self._program)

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
