"""Finds the op whose compiled code does not compute what the graph says.

A stretch of the graph is compiled with every value as an output. Each op is then computed in PyTorch from the
inputs that the compiled op really got, so the difference is that op's own, with nothing carried in from earlier
ones. This runs first on the whole program, where a delegate is one op, and then inside the delegate at fault.

A fault in a fusion goes away when every value is an output. For that, a bisection finds the shortest start of the
delegate that is wrong when it is compiled in one piece. The same finds an op that ends the process.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu import _graphs as graphs
from etnpu._errors import is_lack_of_memory
from etnpu._judge.error import relative_error
from etnpu._simulation import State, folded_encodings, record, simulate
from etnpu._verify.execution import run_part
from etnpu.exir.backend.apart import Crash
from etnpu.exir.backend.faults import Culprit, culprits
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.kinds import Kind, is_op

_OPS_IN_A_STRETCH = 64
_ROUNDING_STEPS = 2  # by which integer arithmetic may differ from its simulation in floats
_SOUND_OP_ERROR = 0.02

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fault:
    ops: list[Node]  # Several where quantization leaves no value between them. The call, for a whole delegate.
    error: float
    alone: bool  # Whether the op is wrong by itself, and not only after those before it.
    program: ExportedProgram  # The graph that `ops` are of.
    crash: Crash | None = None


class FaultFinder:
    """Searches one call of a lowered method."""

    def __init__(self, program: ExportedProgram, inputs: Sequence[Any], state: State, tolerance: float) -> None:
        self.program, self.values = program, record(program, inputs, state)
        self._whole = _Search(program, self.values, None, tolerance)
        called = dict.fromkeys(filter(None, map(graphs.delegate_of, program.graph.nodes)))
        self._inner = {each: _Search(each.original_module, self.values, each, tolerance) for each in called}

    def wrong_op(self) -> Fault | None:
        outer = self._whole.first_wrong_op()
        delegate = graphs.delegate_of(outer.ops[0]) if outer else None
        if outer is None or delegate is None:
            return outer
        inner = self._inner[delegate]
        return inner.first_wrong_op() or inner.first_wrong_start(outer.error / 2) or replace(outer, alone=False)

    def fatal_op(self) -> Fault | None:
        """The op whose compiling or running ends the process."""
        return next(filter(None, (each.first_fatal_start() for each in (*self._inner.values(), self._whole))), None)

    def failing_alike(self, fault: Fault) -> list[Fault]:
        """The other delegated calls of the same ops that also fail, each by itself."""
        return [each for inner in self._inner.values() for each in inner.failing_alike(fault)] if fault.alone else []


class _Search:
    def __init__(
        self, program: ExportedProgram, values: dict[Node, Any], inside: LoweredBackendModule | None, tolerance: float
    ) -> None:
        self.program, self.values, self.inside, self.tolerance = program, values, inside, tolerance
        self.inputs = set(graphs.runtime_inputs(program))
        self.steps, self.unreal = _observable_values(program, self.inputs, in_delegate=inside is not None)

    def first_wrong_op(self) -> Fault | None:
        """The first op that is off by more than the tolerance, or else the worst, if that is more than rounding."""
        worst = None
        for fault in self._own_faults(range(len(self.steps))):
            if fault.crash:  # The program itself ran, so this comes from cutting it up.
                continue
            if fault.error > self.tolerance:
                return fault
            if fault.error > (worst.error if worst else 0.0):
                worst = fault
        # A delegate is always worth opening: what is small at its outputs may be large at the model's.
        return worst if worst and (worst.error > _SOUND_OP_ERROR or graphs.delegate_of(worst.ops[0])) else None

    def first_wrong_start(self, threshold: float) -> Fault | None:
        def error_of(ran: _Ran | Crash | None) -> float | None:
            got = ran.got.items() if isinstance(ran, _Ran) else ()
            error = max((self._error(node, value, self.values[node]) for node, value in got), default=0)
            return error if error > threshold else None

        found = self._culprit(error_of)
        return self._fault(found.units[0], found.failure, alone=found.is_alone) if found else None

    def first_fatal_start(self) -> Fault | None:
        found = self._culprit(lambda ran: ran if isinstance(ran, Crash) else None)
        return self._fault(found.units[0], math.inf, alone=found.is_alone, crash=found.failure) if found else None

    def _culprit(self, failure: Callable[[_Ran | Crash | None], Any]) -> Culprit[int, Any] | None:
        """Each twin is tried by `failing_alike`, since its values are its own."""
        return next(
            culprits(range(len(self.steps)), lambda some: failure(self._run_together(some)), lambda at: at), None
        )

    def failing_alike(self, fault: Fault) -> Iterator[Fault]:
        targets = [node.target for node in fault.ops]
        groups = enumerate(map(self._ops_of, range(len(self.steps))))
        alike = [index for index, ops in groups if [node.target for node in ops] == targets and ops != fault.ops]
        for each in self._own_faults(alike):
            if fault.crash if each.crash else each.error > _SOUND_OP_ERROR:
                yield each

    def _own_faults(self, indices: Sequence[int]) -> Iterator[Fault]:
        for start in range(0, len(indices), _OPS_IN_A_STRETCH):
            yield from self._faults_in(indices[start : start + _OPS_IN_A_STRETCH])

    def _faults_in(self, stretch: Sequence[int]) -> Iterator[Fault]:
        outputs = _flat([self.steps[index] for index in stretch])
        ran = self._run(outputs, self.inputs.union(*self.steps).difference(outputs))
        if not isinstance(ran, _Ran):
            if middle := len(stretch) // 2:  # Some value cannot be an output. Its neighbours may.
                yield from self._faults_in(stretch[:middle])
                yield from self._faults_in(stretch[middle:])
            elif ran:
                yield self._fault(stretch[0], math.inf, alone=True, crash=ran)
            return
        copies = dict(zip(ran.part.graph.output_node().args[0], outputs))
        errors = {}

        def compare(copy: Node, wanted: Any) -> Any:
            if (node := copies.get(copy)) is None:
                return wanted
            got = ran.got[node]
            errors[node] = self._error(node, got, wanted)
            return got.to(wanted.dtype) if got.shape == wanted.shape else wanted

        for node, got in ran.got.items():  # PyTorch may refuse what a wrong op gave a later one, such as an index.
            errors[node] = self._error(node, got, self.values[node])
        with contextlib.suppress(IndexError, RuntimeError):
            simulate(ran.part, ran.inputs, inside=self.inside, watch=compare)
        for index in stretch:
            if error := max(errors[node] for node in self.steps[index]):
                yield self._fault(index, error, alone=True)

    def _run_together(self, indices: Sequence[int]) -> _Ran | Crash | None:
        """Compiles consecutive steps as one, for the values that are still needed after them."""
        computed = _flat(self.steps[indices[0] : indices[-1] + 1])
        later = [*_flat(self.steps[indices[-1] + 1 :]), self.program.graph.output_node()]
        live = graphs.needed_for(later, set(computed).__contains__)
        return self._run([node for node in computed if node in live], self.inputs.union(*self.steps[: indices[0]]))

    def _run(self, outputs: list[Node], given: set[Node]) -> _Ran | Crash | None:
        try:
            part, sources = graphs.part_for(self.program, outputs, given)
            inputs = [self.values[node] for node in sources]
            return _Ran(part, inputs, dict(zip(outputs, run_part(part, inputs, self.inside), strict=True)))
        except Crash as crash:
            return crash
        except Exception as error:  # Backends refuse with errors of every type. The verdict stands without this part.
            if is_lack_of_memory(error):
                raise
            logger.debug("Could not run the part that computes %s", outputs, exc_info=True)
            return None

    def _error(self, node: Node, got: torch.Tensor, wanted: torch.Tensor) -> float:
        if wanted.is_floating_point():
            encoding = _float_encoding(node, self.inside)
        elif encoding := _code_encoding(node):
            got, wanted = encoding.decode(got), encoding.decode(wanted)
        return relative_error(got, wanted, step=_ROUNDING_STEPS * encoding.scale if encoding else 0.0)

    def _fault(self, index: int, error: float, *, alone: bool, crash: Crash | None = None) -> Fault:
        return Fault(self._ops_of(index), error, alone, self.program, crash)

    def _ops_of(self, index: int) -> list[Node]:
        value = graphs.producer(self.steps[index][0])
        group, stack = {value}, [value]
        while stack:
            fresh = self.unreal.intersection(stack.pop().all_input_nodes) - group
            group |= fresh
            stack += fresh
        return sorted(node for node in group if not graphs.is_plumbing(node)) or [value]


@dataclass(frozen=True)
class _Ran:
    part: ExportedProgram
    inputs: list[Any]
    got: dict[Node, Any]


def _flat(steps: Sequence[list[Node]]) -> list[Node]:
    return list(itertools.chain.from_iterable(steps))


def _observable_values(
    program: ExportedProgram, inputs: set[Node], *, in_delegate: bool
) -> tuple[list[list[Node]], set[Node]]:
    """For each op that depends on an input, its results that exist at run time. Also the values that do not."""
    varying = set(inputs)
    unreal: set[Node] = set()
    steps: dict[Node, list[Node]] = {}
    for node in program.graph.nodes:
        if node.op != "call_function" or node.is_impure() or varying.isdisjoint(node.all_input_nodes):
            continue
        varying.add(node)
        value = node.meta.get("val")
        is_tensor = isinstance(value, torch.Tensor)
        # From a DQ to the next Q, a backend computes on codes, and the floats in the graph are never made.
        on_codes = is_op(node, Kind.DEQUANTIZE) or not unreal.isdisjoint(node.all_input_nodes)
        is_output = any(user.op == "output" for user in node.users)
        if in_delegate and on_codes and not is_output and (not is_tensor or value.is_floating_point()):
            unreal.add(node)
        elif is_tensor and node.users:
            steps.setdefault(graphs.producer(node), []).append(node)
    return list(steps.values()), unreal


def _float_encoding(node: Node, inside: LoweredBackendModule | None) -> Encoding | None:
    if result := graphs.delegate_result(node):
        node, inside = result
    return Encoding.of(node) if is_op(node, Kind.DEQUANTIZE) else folded_encodings(inside)(node)


def _code_encoding(node: Node) -> Encoding | None:
    if result := graphs.delegate_result(node):
        node = result[0]
    return Encoding.of(node) if is_op(node, Kind.QUANTIZE) else None
