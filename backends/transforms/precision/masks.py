"""Finds the tensors through which an attention mask can reach a softmax. Their huge values only need to stay huge."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op, is_float_tensor, is_tensor
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten

HUGE = 1e3  # A magnitude from which a value may be a mask.

_SUMS = {"add", "sub", "rsub", "neg"}
_CHOICES = {"where", "masked_fill", "maximum", "max", "clamp", "clamp_min"}
KEEP_ORDER = Kind.RESHAPE | Kind.COPY | Kind.CAST, aten.dropout, aten.dropout_
MOVES = *KEEP_ORDER, Kind.MOVE | Kind.PAD, aten.index, aten.index_select, aten.triu, aten.tril, aten.triu_, aten.tril_


def softmax_inputs(module: GraphModule) -> dict[Node, int]:
    """Each with the softmax's dim. A softmax that is written out has two: before and after it subtracts the peak."""
    found: dict[Node, int] = {}
    for op in map(Op, module.graph.nodes):
        if op.is_(Kind.SOFTMAX):
            found[op["self"]] = op["dim"]
        elif op.name == "exp" and (shifted := op.source).name == "sub" and is_tensor(shifted["other"]):
            peak = shifted.operand("other")
            if peak.name == "amax" and peak["self"] is shifted["self"] and peak["keepdim"] and len(peak["dim"]) == 1:
                found |= dict.fromkeys((shifted["self"], shifted.node), peak["dim"][0])
    return found


def mask_gains(module: GraphModule, stored: Stored | None = None) -> dict[Node, float]:
    """The tensors that can carry a mask, each with the factor that scales it on its way to the softmax."""
    gains, stored = dict.fromkeys(softmax_inputs(module), 1.0), stored or Stored(module)
    for op in (Op(node, stored) for node in reversed(module.graph.nodes)):
        if op.name == "scaled_dot_product_attention" and is_tensor(op["attn_mask"]):
            gains[op["attn_mask"]] = 1.0
        for operand, factor in carriers(op) if op.node in gains else ():
            gains[operand] = min(gains.get(operand, float("inf")), gains[op.node] * factor)
    return gains


def carriers(op: Op) -> Iterator[tuple[Node, float]]:
    """The operands whose huge values make the result huge, each with the factor that scales it."""
    name = op.base_name
    if name in _SUMS | _CHOICES or op.is_(*MOVES, Kind.JOIN):
        yield from ((operand, 1.0) for operand in op.node.all_input_nodes if is_float_tensor(operand))
    elif name in ("mul", "div"):
        for tensor, scalar in (op.args[:2], op.args[1::-1]) if name == "mul" else (op.args[:2],):
            if size := _size(op, scalar):
                factor = size if name == "mul" else 1 / size
                carrier, gain = (scalar, 1.0) if factor >= HUGE else (tensor, factor)
                yield from [(carrier, gain)] if is_float_tensor(carrier) else ()


def _size(op: Op, scalar: Any) -> float | None:
    if isinstance(scalar, Node):
        value = Op(scalar, op.stored).constant
        return abs(float(value.detach())) if value is not None and value.numel() == 1 else None
    return abs(scalar)


def after_mask_values(tensors: Collection[Node], stored: Stored) -> set[Node]:
    """Those of `tensors` that the graph can make hugely negative, whether or not any sample does."""
    found: set[Node] = set()
    for op in (Op(node, stored) for node in sorted(tensors)):
        passes_on = op.base_name in ("add", "where", "masked_fill") or op.is_(*MOVES, Kind.JOIN)
        is_chosen = any((op.number(name) or 0) <= -HUGE for name in ("self", "other", "value")) if passes_on else False
        if is_chosen or (passes_on and not found.isdisjoint(op.node.all_input_nodes)):
            found.add(op.node)
    return found
