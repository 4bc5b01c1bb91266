"""Reads the report off a lowered program."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from executorch.exir import EdgeProgramManager, ExecutorchProgramManager, memory
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.sym_util import eval_upper_bound
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etnpu._backends import backend_of_delegate
from etnpu._compat.private.torch import tree_leaves
from etnpu._report.binaries import Binaries
from etnpu._report.bit_widths import activation_bits, weight_bits
from etnpu._report.records import UNRECORDED, Boundary, CostlyOp, CpuOp, Delegate, IntegerOp, Op
from etnpu._report.result import Report
from etnpu._report.signatures import linked_by, signature_of
from etnpu.exir.backend.estimate import Estimate, kept_estimate
from etnpu.exir.graph.kinds import Kind, aten_op, is_op, kind_of
from etnpu.exir.graph.out_variants import functional_variant
from etnpu.exir.graph.provenance import node_id, op_name, origins, replaced_id, source_line
from etnpu.exir.graph.reasons import Cause, Reason, cpu_reason
from etnpu.exir.graph.stored import Stored

BOUNDARIES = "etnpu_boundaries"  # in the notes of a method's module
_BOOKKEEPING = (operator.getitem, memory.alloc, memory.free)


def report(edge: EdgeProgramManager | ExecutorchProgramManager | ExportedProgram, *, estimate: bool = False) -> Report:
    """Says what each delegate of a lowered program holds, and why each other op is on the CPU.

    With `estimate`, a delegate that has no estimate of its cycles yet is compiled once more to get one.
    """
    delegates: list[Delegate] = []
    cpu_ops: list[CpuOp] = []
    boundaries: list[Boundary] = []
    binaries = Binaries()
    for method, program in _programs(edge).items():
        boundaries += program.graph_module.meta.get(BOUNDARIES, ())
        for step, (scope, nodes) in enumerate(_steps(program.graph_module)):
            if nodes[0].target is executorch_call_delegate:
                delegates.append(_delegate(nodes[0], scope, method, step, estimate, binaries))
            else:
                cpu_ops.append(_cpu_op(nodes, method, step))
    methods = tuple(itertools.starmap(signature_of, _programs(edge).items()))
    linked = linked_by(edge) if isinstance(edge, ExecutorchProgramManager) else None
    return Report(tuple(delegates), tuple(cpu_ops), boundaries=tuple(boundaries), methods=methods, linked=linked)


def describe_op(node: Node) -> Op:
    return Op(node_id(node), _edge_op_name(node.target), _module_path(node), source_line(node))


def _programs(edge: Any) -> dict[str, ExportedProgram]:
    if isinstance(edge, ExportedProgram):
        return {"forward": edge}
    if isinstance(edge, EdgeProgramManager | ExecutorchProgramManager):
        return {method: edge.exported_program(method) for method in sorted(edge.methods)}
    raise TypeError(f"etnpu.report takes what to_edge_transform_and_lower returns, not a {type(edge).__name__}.")


def _ops(module: GraphModule, scope: str = "") -> Iterator[tuple[str, Node]]:
    """Every op with the name of its subgraph. The branches and bodies of control flow follow their op."""
    for node in module.graph.nodes:
        if node.op != "call_function" or node.target in _BOOKKEEPING:
            continue
        yield scope, node
        for argument in node.all_input_nodes:
            if argument.op == "get_attr" and isinstance(body := _attribute(argument), GraphModule):
                yield from _ops(body, f"{scope}{argument.target}.")


def _steps(module: GraphModule) -> list[tuple[str, list[Node]]]:
    """One step for each op. The nodes that repair made of one op are one step."""
    steps: dict[Any, tuple[str, list[Node]]] = {}
    for scope, node in _ops(module):
        replaced = None if node.target is executorch_call_delegate else replaced_id(node)
        steps.setdefault((scope, replaced or node), (scope, []))[1].append(node)
    return list(steps.values())


def _edge_op_name(target: Any) -> str:
    return op_name(functional_variant(target))


def _attribute(node: Any) -> Any:
    return operator.attrgetter(node.target)(node.graph.owning_module)


def _delegate(call: Node, scope: str, method: str, step: int, estimate: bool, binaries: Binaries) -> Delegate:
    handle, *inputs = call.all_input_nodes
    lowered = _attribute(handle)
    stored, backend = Stored.of(lowered.original_module), backend_of_delegate(lowered.backend_id)
    return Delegate(
        name=f"{scope}{handle.target}",
        backend=lowered.backend_id,
        method=method,
        step=step,
        input_bytes=_bytes(inputs),
        output_bytes=_bytes([call]),
        compiled_bytes=len(lowered.processed_bytes),
        ops=tuple(_delegated_op(node, stored) for _, node in _ops(lowered.original_module.graph_module)),
        **binaries.sharing(method, lowered),
        qnn_version=backend.compiler_version() if backend else None,
        **_estimate_fields(lowered, backend.estimate(lowered) if estimate and backend else kept_estimate(lowered)),
    )


def _delegated_op(node: Node, stored: Stored) -> Op:
    op, bits = describe_op(node), (activation_bits(node), weight_bits(node, stored))
    return (
        IntegerOp(op.node_id, op.op, op.module, op.source, *bits)
        if any(bits) and not is_op(node, Kind.CONVERSION)
        else op
    )


def _estimate_fields(lowered: Any, estimate: Estimate | None) -> dict[str, Any]:
    if estimate is None:
        return {}
    nodes = {node.name: node for node in lowered.original_module.graph.nodes}
    return {
        "estimated_cycles": estimate.cycles,
        "estimated_ddr_bytes": estimate.ddr_bytes,
        "estimated_on": estimate.soc,
        "estimate_stands_in_for": None if estimate.lowered_for == estimate.soc else estimate.lowered_for,
        "estimated_floor_cycles": estimate.floor_cycles,
        "scratch_bytes": estimate.scratch_bytes,
        "estimated_spilled_bytes": estimate.spilled_bytes,
        "spilling_ops": tuple(describe_op(nodes[name]) for name in estimate.spillers),
        "costly_ops": tuple(
            CostlyOp(
                **vars(describe_op(nodes[each.node_names[0]])), count=len(each.node_names), estimated_cycles=each.cycles
            )
            for each in estimate.culprits
        ),
    }


def _cpu_op(nodes: list[Node], method: str, step: int) -> CpuOp:
    first = describe_op(nodes[0])
    history = origins(nodes[0])
    op = history[-1] if history and replaced_id(nodes[0]) else first.op
    reason = next(filter(None, map(cpu_reason, nodes)), None) or _evident_reason(op, nodes[0])
    return CpuOp(
        node_id=first.node_id,
        op=op,
        module=first.module,
        source=first.source,
        method=method,
        step=step,
        cause=reason.cause.value if reason else UNRECORDED,
        detail=reason.detail if reason else "",
        origins=tuple(name for name in history if name != op),
        runs_as=tuple(_edge_op_name(node.target) for node in nodes),
    )


def _evident_reason(op: str, node: Node) -> Reason | None:
    """These nodes are added after the search as well, where nothing records a reason."""
    if op == "aten.copy_.default":
        return Reason(Cause.BOUNDARY, "stores the new value of a buffer or an input")
    if kind_of(functional_variant(aten_op(node))) & Kind.CONVERSION:
        return Reason(Cause.BOUNDARY, "converts between float and quantized values")
    return None


def _module_path(node: Node) -> str | None:
    stack = node.meta.get("nn_module_stack")
    path = list(stack.values())[-1][0] if stack else ""
    return path.removeprefix("L['self']").removeprefix(".") or None


def _bytes(nodes: Iterable[Node]) -> int | None:
    """The memory that ExecuTorch plans for these values, or None where a size depends on data and has no bound."""
    total = 0
    for value in tree_leaves([node.meta.get("val") for node in nodes]):
        if isinstance(value, torch.Tensor):
            try:
                total += math.prod(map(eval_upper_bound, value.shape)) * value.element_size()
            except RuntimeError:
                return None
    return total
