"""The inputs that say which tokens are padding, and the masks that are returned."""

from __future__ import annotations

import enum
from collections.abc import Collection
from typing import Any

from torch.fx import GraphModule, Node

from etnpu.backends.transforms.precision.masks import HUGE, carriers, mask_gains
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op, is_float_tensor, is_integer, is_tensor
from etnpu.exir.graph.stored import Stored

_MOVES = Kind.MOVE | Kind.COPY | Kind.CAST | Kind.JOIN | Kind.PAD
_LOGIC = {"logical_not", "bitwise_not", "logical_and", "logical_or", "__and__", "__or__", "bitwise_and", "bitwise_or"}
_KEEPS_FLAGS = {*_LOGIC, "mul", "rsub", "sub", "index", "tril", "triu"}
_MODEST_MASK = 100.0  # A fill from this size on would leave ordinary values few codes.


class Role(enum.Enum):
    FLAGS = enum.auto()  # It is 0 or 1.
    ADDED = enum.auto()  # It is 0, or far below.


def mask_inputs(module: GraphModule, stored: Stored) -> dict[Node, Role | float]:
    """The inputs that can hide scores from a softmax. A number is the id with which an input is compared for that."""
    found: dict[Node, Role | float] = {}
    pending: list[Any] = []
    for op in (Op(node, stored) for node in mask_gains(module, stored)):
        if stored.is_input(op.node) and is_float_tensor(op.node):
            found[op.node] = Role.ADDED
        elif is_tensor(op.node) and not is_float_tensor(op.node):
            pending.append(op.node)
        elif op.base_name in ("where", "masked_fill"):
            pending.append(op.get("condition", op.get("mask")))
        elif op.base_name == "mul" and _has_huge_number(op, HUGE):
            pending += op.node.all_input_nodes
    seen: set[Node] = set()
    while pending:
        if not is_tensor(node := pending.pop()) or node in seen:
            continue
        seen.add(node)
        op = Op(node, stored)
        if stored.is_input(node):
            found[node] = Role.FLAGS
        elif op.is_(_MOVES) or op.base_name in _KEEPS_FLAGS:
            pending += node.all_input_nodes[: 1 if op.base_name == "index" or op.is_(Kind.CAST) else None]
        elif op.base_name in ("eq", "ne", "gt") and (number := op.number("other")) is not None:
            if stored.is_input((source := _before_moves(op.source)).node) and is_integer(source.dtype):
                found.setdefault(source.node, number)
            else:
                pending.append(source.node)
    return found


def returned_masks(module: GraphModule, stored: Stored, masked_inputs: Collection[Node]) -> set[Node]:
    """The ops from the one that makes a mask up to an output, where no softmax comes between."""
    before_outputs = {
        node: list[Node]() for node in module.graph.output_node().all_input_nodes if is_float_tensor(node)
    }
    for op in (Op(node, stored) for node in reversed(module.graph.nodes) if node in before_outputs):
        is_passed_on = "log_softmax" in op.name
        sources = op.node.all_input_nodes if is_passed_on else [each for each, _ in carriers(op)]
        before_outputs.update({each: [] for each in sources if each not in before_outputs} | {op.node: sources})
    found: set[Node] = set()
    for op in (Op(node, stored) for node in module.graph.nodes if node in before_outputs):
        if op.node in masked_inputs or not found.isdisjoint(before_outputs[op.node]) or _makes_a_mask(op):
            found.add(op.node)
    return {node for node in found if node.op == "call_function"}


def _makes_a_mask(op: Op) -> bool:
    if op.is_weight:
        return is_float_tensor(op.node) and op.constant is not None and bool((op.constant <= -HUGE).any())
    if op.base_name in ("where", "masked_fill", "full", "full_like", "new_full", "scalar_tensor"):
        return _has_huge_number(op, _MODEST_MASK) or _has_huge_number(op, _MODEST_MASK, sign=1)
    return op.base_name == "mul" and _has_huge_number(op, _MODEST_MASK)


def _has_huge_number(op: Op, size: float, sign: int = -1) -> bool:
    return any(sign * (op.number(name) or 0) >= size for name in ("self", "other", "value", "fill_value", "s"))


def _before_moves(op: Op) -> Op:
    while op.is_(Kind.MOVE | Kind.COPY):
        op = op.source
    return op
