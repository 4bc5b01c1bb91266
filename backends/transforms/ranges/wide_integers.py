"""Keeps int64 arithmetic on the CPU where ordinary ids can take it beyond what an NPU's int32 holds."""

from __future__ import annotations

import functools

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.transforms.ranges.bounds import Bounds
from etnpu.exir.graph.aliases import recompute, stored_values
from etnpu.exir.graph.builder import Builder, erase_unused
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op, dtype_of, is_integer, is_tensor, set_value
from etnpu.exir.graph.provenance import get_note, set_note
from etnpu.exir.graph.reasons import Cause, Reason, is_pinned, pin_to_cpu

_WIDE = "etnpu_int64"
_GROWS = {"mul", "pow", "square", "__lshift__", "bitwise_left_shift"}
_MOST, _MOST_IN_A_SUM = 2**31 - 1, 2**24  # HTP adds up in fp32.


class PinWideIntegers(PassBase):
    def __init__(self, edge_program: ExportedProgram | None = None) -> None:
        self.edge_program = edge_program

    def call(self, graph_module: GraphModule) -> PassResult:
        ops = [
            op for op in map(Op, graph_module.graph.nodes) if op.aten and is_tensor(op.node) and op.dtype == torch.int64
        ]
        grown: set[Node] = set()
        for op in ops:
            if op.base_name in _GROWS or op.is_(Kind.MATMUL) or not grown.isdisjoint(op.node.all_input_nodes):
                grown.add(op.node)
        bounds = Bounds(graph_module, stored_values(graph_module, self.edge_program)) if grown else None
        for op in (op for op in ops if op.node in grown):
            is_sum = op.base_name in ("sum", "cumsum") or op.is_(Kind.MATMUL)
            if bounds and (peak := bounds[op.node].peak) > (_MOST_IN_A_SUM if is_sum else _MOST):
                reason = Reason(
                    Cause.DTYPE, f"ordinary ids can take {op.node.name} to {peak:.2g}, which the NPU cannot hold"
                )
                for node in (op.node, *op.node.users) if peak > _MOST else (op.node,):
                    if node.op == "call_function" and not is_pinned(node):
                        pin_to_cpu(node, reason)
                        set_note(node, _WIDE, peak > _MOST)
        return PassResult(graph_module, False)


def needs_int64(node: Node) -> bool:
    return node.op == "call_function" and bool(get_note(node, _WIDE))


def restore_int64(module: GraphModule) -> None:
    """Undoes, for the pinned ops, a backend's narrowing of every integer to int32."""

    def widened(operand: Node, reader: Node) -> Node:
        while is_op(operand, Kind.CAST) and dtype_of(operand) == torch.int32 and is_integer(Op(operand).source.dtype):
            operand = operand.all_input_nodes[0]
        return (
            Builder(reader).cast(operand, torch.int64)
            if is_tensor(operand) and dtype_of(operand) == torch.int32
            else operand
        )

    wide = [node for node in module.graph.nodes if needs_int64(node) and is_tensor(node) and not is_op(node, Kind.CAST)]
    for node in wide:
        before, operands = dtype_of(node), node.all_input_nodes
        node.args, node.kwargs = map_arg((node.args, node.kwargs), functools.partial(widened, reader=node))
        if node.kwargs.get("dtype") == torch.int32:
            node.update_kwarg("dtype", torch.int64)
        set_value(node, recompute(node))
        others = [user for user in node.users if not needs_int64(user) and not is_op(user, Kind.CAST)]
        if others and dtype_of(node) != before:
            narrow = Builder(node, before=node.next).cast(node, before)
            for user in others:
                user.replace_input_with(node, narrow)
        erase_unused(module.graph, operands)
    if wide:
        module.recompile()
