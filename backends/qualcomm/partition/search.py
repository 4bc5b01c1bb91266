"""`QnnPartitioner.partition`: the linear search, with a reason on every node that it leaves out."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from executorch.backends.qualcomm.partition.common_defs import constant_operator
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
from executorch.backends.qualcomm.utils.constants import QCOM_BYPASS_NODE, QCOM_QUANT_ATTRS
from executorch.exir.backend.partitioner import PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.partitioner import Partition

from etnpu._compat.private.qualcomm import without_orphaned_dequantizes
from etnpu.backends.qualcomm.partition.cpu_rules import DYNAMIC
from etnpu.backends.qualcomm.partition.support import ExplainedSupport
from etnpu.exir.backend.partition_size import split_oversized
from etnpu.exir.backend.runtime_inputs import find_runnable_partitions
from etnpu.exir.backend.skip_sets import SkipSets
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import is_float_tensor, tensors_of
from etnpu.exir.graph.reasons import Cause, Reason, cpu_reason, record_reason
from etnpu.exir.graph.stored import Stored
from etnpu.exir.options import Options
from etnpu.exir.partition import constant_only_nodes, find_partitions, tuple_producer
from etnpu.exir.state.placement import keep_out_of_delegates
from etnpu.exir.validation import validate_partitions

_CONSTANT_FOR_CPU = Reason(Cause.BOUNDARY, "it prepares a constant that is read outside a delegate")
_NO_RUNTIME_INPUT = Reason(Cause.NO_RUNTIME_INPUT, "it reads only constants, and HTP refuses a graph without inputs")
_NOT_WORTH_A_DELEGATE = Reason(Cause.BOUNDARY, "it only moves or converts a value for ops with dynamic sizes")
_PADS_AN_INPUT = Reason(Cause.BOUNDARY, "it brings an input of dynamic size to the size that the delegate takes")
_NESTED = Reason(Cause.NO_BUILDER, "it is inside control flow, which QNN does not enter")

_ONLY_MOVES = Kind.CAST | Kind.RESHAPE | Kind.PERMUTE | Kind.EXPAND | Kind.SLICE | Kind.DEQUANTIZE


def partition(partitioner: Any, edge_program: ExportedProgram) -> PartitionResult:
    partitioner.tag_nodes(_partitions(partitioner, edge_program), edge_program)
    tag_constant_data(edge_program)
    keep_out_of_delegates(edge_program)
    return PartitionResult(edge_program, partitioner.partition_tags)


def _partitions(partitioner: Any, edge_program: ExportedProgram) -> list[Partition]:
    skips = SkipSets(partitioner.skip_node_id_set, partitioner.skip_node_op_set)
    support = ExplainedSupport(edge_program, partitioner.compiler_specs_snapshot, skips)
    is_weight = Stored.of(edge_program).is_weight

    ops = [node for node in edge_program.graph.nodes if node.op.startswith("call_") and not tuple_producer(node)]
    verdicts = support.verdicts(ops)
    supported: list[Node] = []

    def is_supported(node: Node) -> bool:
        reason = verdicts[node]
        if reason is None:
            supported.append(node)
        if reason or cpu_reason(node):
            record_reason(node, reason)
        return reason is None

    # GPU takes graphs without inputs, and LPAI has placed its boundaries before partitioning.
    if partitioner.backend == QnnExecuTorchBackendType.kHtpBackend:
        groups = find_runnable_partitions(edge_program.graph, is_supported, is_weight)
        if any(cpu_reason(node) == DYNAMIC for node in edge_program.graph.nodes):
            idle = [nodes for nodes in groups if all(is_op(node, _ONLY_MOVES) for node in nodes)]
            groups = [nodes for nodes in groups if nodes not in idle]
            for node in itertools.chain(*idle):
                supported.remove(node)
                record_reason(node, _NOT_WORTH_A_DELEGATE)
        groups = _within_limits(groups, edge_program, support.target.options)
    else:
        groups = find_partitions(edge_program.graph, is_supported, is_constant=is_weight)
    partitions = [Partition(i, _without_exported_constants(nodes)) for i, nodes in enumerate(groups)]
    partitions = without_orphaned_dequantizes(partitioner, partitions, edge_program)
    validate_partitions(edge_program.graph, [partition.nodes for partition in partitions])

    grouped = {node for nodes in groups for node in nodes}
    delegated = {node for partition in partitions for node in partition.nodes}
    for node in supported:
        if node not in delegated:
            is_boundary = node in grouped or node.meta.get(QCOM_BYPASS_NODE)
            record_reason(node, _CONSTANT_FOR_CPU if is_boundary else _NO_RUNTIME_INPUT)
    _note_padding(edge_program.graph.nodes, delegated)
    for module in list(edge_program.graph_module.modules())[1:]:
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if node.op == "call_function":
                record_reason(node, _NESTED)
    return partitions


def _within_limits(groups: list[list[Node]], program: ExportedProgram, options: Options) -> list[list[Node]]:
    is_weight = Stored.of(program).is_weight
    constants, weight_bytes = (
        constant_only_nodes(program.graph.nodes, is_weight),
        functools.partial(_weight_bytes, is_weight),
    )
    groups = [piece for nodes in groups for piece in split_oversized(nodes, options.max_delegate_ops, constants)]
    most = options.max_delegate_bytes
    return [piece for nodes in groups for piece in split_oversized(nodes, most, constants, weight_bytes)]


def _weight_bytes(is_weight: Callable[[Node], bool], node: Node) -> int:
    """As HTP stores the weights that `node` is the first to read: codes in their own bits, and floats in 16."""
    total = 0
    for weight in (each for each in node.all_input_nodes if is_weight(each) and next(iter(each.users)) is node):
        codes = weight.meta.get(QCOM_QUANT_ATTRS) or {}
        bits = (codes["quant_max"] - codes["quant_min"]).bit_length() if codes.get("quant_max") else 16
        total += sum(each.numel() for each in tensors_of(weight)) * bits // 8
    return total


def _without_exported_constants(nodes: list[Node]) -> list[Node]:
    """QNN builds `full` and `arange` as static tensors, and a static tensor cannot be an output."""
    members = set(nodes)
    return [n for n in nodes if n.all_input_nodes or n.target not in constant_operator or members.issuperset(n.users)]


def _note_padding(nodes: Iterable[Node], delegated: Collection[Node]) -> None:
    """Ops of dynamic size are a boundary if they come first, only move values and count, and feed only delegates."""
    found: dict[Node, None] = {}
    for node in nodes:
        is_early = all(each in found or not each.all_input_nodes for each in node.all_input_nodes)
        is_light = not is_float_tensor(node) or is_op(node, _ONLY_MOVES | Kind.LOOKUP | Kind.PAD | Kind.JOIN)
        if node.op == "call_function" and node not in delegated and is_early and is_light:
            found[node] = None
    dynamic = [node for node in found if (reason := cpu_reason(node)) and reason.cause == Cause.SHAPE]
    dynamic += [node for node in found if node.users and set(node.users) <= set(dynamic)]
    if all(user in found or user in delegated for node in dynamic for user in node.users):
        for node in dynamic:
            record_reason(node, _PADS_AN_INPUT)
