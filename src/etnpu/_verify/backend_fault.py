"""Finds the op whose compiled code does not compute what the graph says.

A stretch of the graph is compiled with every value as an output. Each op is then computed in PyTorch from the
inputs that the compiled op really got, so the difference is that op's own, with nothing carried in from earlier
ones. This runs first on the whole program, where a delegate is one op, and then inside the delegate at fault.

A fault in a fusion goes away when every value is an output. For that, a bisection finds the shortest start of the
delegate that is wrong when it is compiled in one piece.
"""

from __future__ import annotations

import bisect
import itertools
import logging
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._verify import graphs
from etnpu._verify.error import relative_error
from etnpu._verify.execution import run_part
from etnpu._verify.simulation import folded_encodings, record, simulate
from etnpu.exir.encoding import Encoding

_OPS_IN_A_STRETCH = 64
_ROUNDING_STEPS = 2  # by which integer arithmetic may differ from its simulation in floats
_SOUND_OP_ERROR = 0.02

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fault:
    ops: list[Node]  # Several where quantization leaves no value between them. The call, for a whole delegate.
    error: float
    alone: bool  # Whether the op is wrong by itself, and not only after those before it.


def find_backend_fault(program: ExportedProgram, inputs: Sequence[Any], tolerance: float) -> Fault | None:
    whole = _Search(program, inputs, None, tolerance)
    outer = whole.first_wrong_op()
    delegate = graphs.delegate_of(outer.ops[0]) if outer else None
    if outer is None or delegate is None:
        return outer
    call_inputs = [whole.values.get(node) for node in outer.ops[0].args[1:]]  # type: ignore[arg-type]
    inner = _Search(delegate.original_module, call_inputs, delegate, tolerance)
    return inner.first_wrong_op() or inner.first_wrong_start(outer.error / 2) or Fault(outer.ops, outer.error, False)


class _Search:
    def __init__(
        self, program: ExportedProgram, inputs: Sequence[Any], inside: LoweredBackendModule | None, tolerance: float
    ) -> None:
        self.program, self.inside, self.tolerance = program, inside, tolerance
        self.values: dict[Node, Any] = record(program, inputs, inside)
        self.inputs = set(graphs.runtime_inputs(program))
        self.steps, self.unreal = _observable_values(program, self.inputs, in_delegate=inside is not None)

    def first_wrong_op(self) -> Fault | None:
        """The first op that is off by more than the tolerance, or else the worst, if that is more than rounding."""
        worst = None
        for start in range(0, len(self.steps), _OPS_IN_A_STRETCH):
            for fault in self._own_errors(start, min(start + _OPS_IN_A_STRETCH, len(self.steps))):
                if fault.error > self.tolerance:
                    return fault
                if fault.error > (worst.error if worst else 0.0):
                    worst = fault
        # A delegate is always worth opening: what is small at its outputs may be large at the model's.
        return worst if worst and (worst.error > _SOUND_OP_ERROR or graphs.delegate_of(worst.ops[0])) else None

    def first_wrong_start(self, threshold: float) -> Fault | None:
        errors: dict[int, float] = {}

        def is_wrong(last: int) -> bool:
            errors[last] = self._error_after(last)
            return errors[last] > threshold

        last = bisect.bisect_left(range(len(self.steps)), True, key=is_wrong)
        return Fault(self._ops_of(last), errors[last], alone=False) if last < len(self.steps) else None

    def _own_errors(self, start: int, end: int) -> Iterator[Fault]:
        outputs = _flat(self.steps[start:end])
        ran = self._run(outputs, self.inputs.union(*self.steps[:start]))
        if ran is None:
            if end - start > 1:  # Some value cannot be an output. Its neighbours may.
                yield from self._own_errors(start, (start + end) // 2)
                yield from self._own_errors((start + end) // 2, end)
            return
        part, inputs, got = ran
        copies = dict(zip(part.graph.output_node().args[0], outputs))
        errors = {}

        def compare(copy: Node, wanted: Any) -> Any:
            if (node := copies.get(copy)) is None:
                return wanted
            errors[node] = self._error(node, got[node], wanted)
            return got[node].to(wanted.dtype) if got[node].shape == wanted.shape else wanted

        simulate(part, inputs, inside=self.inside, watch=compare)
        for index in range(start, end):
            if error := max(errors[node] for node in self.steps[index]):
                yield Fault(self._ops_of(index), error, alone=True)

    def _error_after(self, last: int) -> float:
        """The error of the values that are still needed after a step, with all up to it compiled together."""
        computed = _flat(self.steps[: last + 1])
        later = [*_flat(self.steps[last + 1 :]), self.program.graph.output_node()]
        live = graphs.needed_for(later, set(computed).__contains__)
        ran = self._run([node for node in computed if node in live], self.inputs)
        return max((self._error(node, got, self.values[node]) for node, got in ran[2].items()), default=0) if ran else 0

    def _run(self, outputs: list[Node], given: set[Node]) -> tuple[ExportedProgram, list[Any], dict[Node, Any]] | None:
        try:
            part, sources = graphs.part_for(self.program, outputs, given)
            inputs = [self.values[node] for node in sources]
            return part, inputs, dict(zip(outputs, run_part(part, inputs, self.inside), strict=True))
        except Exception:  # Backends refuse graphs with errors of every type, and the verdict stands without this part.
            logger.debug("Could not run the part that computes %s", outputs, exc_info=True)
            return None

    def _error(self, node: Node, got: torch.Tensor, wanted: torch.Tensor) -> float:
        if wanted.is_floating_point():
            encoding = _float_encoding(node, self.inside)
        elif encoding := _code_encoding(node):
            got, wanted = encoding.decode(got), encoding.decode(wanted)
        return relative_error(got, wanted, step=_ROUNDING_STEPS * encoding.scale if encoding else 0.0)

    def _ops_of(self, index: int) -> list[Node]:
        value = graphs.producer(self.steps[index][0])
        group, stack = {value}, [value]
        while stack:
            fresh = self.unreal.intersection(stack.pop().all_input_nodes) - group
            group |= fresh
            stack += fresh
        plumbing = (graphs.is_quantize, graphs.is_dequantize, lambda node: node.target is operator.getitem)
        return sorted(node for node in group if not any(test(node) for test in plumbing)) or [value]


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
        on_codes = graphs.is_dequantize(node) or not unreal.isdisjoint(node.all_input_nodes)
        is_output = any(user.op == "output" for user in node.users)
        if in_delegate and on_codes and not is_output and (not is_tensor or value.is_floating_point()):
            unreal.add(node)
        elif is_tensor and node.users:
            steps.setdefault(graphs.producer(node), []).append(node)
    return list(steps.values()), unreal


def _delegate_result(node: Any) -> tuple[Node, LoweredBackendModule] | None:
    """For a result of a delegate, the node inside it that computes the result."""
    delegate = graphs.delegate_of(graphs.producer(node))
    if delegate is None:
        return None
    inner = delegate.original_module
    name = inner.graph_signature.user_outputs[node.args[1]]
    return next(output for output in inner.graph.output_node().all_input_nodes if output.name == name), delegate


def _float_encoding(node: Node, inside: LoweredBackendModule | None) -> Encoding | None:
    if result := _delegate_result(node):
        node, inside = result
    return _per_tensor(node) if graphs.is_dequantize(node) else folded_encodings(inside)(node)


def _code_encoding(node: Node) -> Encoding | None:
    if result := _delegate_result(node):
        node = result[0]
    return _per_tensor(node) if graphs.is_quantize(node) else None


def _per_tensor(node: Any) -> Encoding | None:
    fields = node.args[1:5]
    return Encoding(*fields) if all(isinstance(field, int | float) for field in fields) else None
