"""Finds attention over a cache in an ATen graph without writes in place, as SDPA or written out."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.fx import Node

from etnpu.backends.transforms.attention.reading import Reading, reading_of
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op, is_float_tensor, is_static, shape_of
from etnpu.exir.graph.reasons import is_pinned
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class CachedAttention:
    last: Node  # The SDPA, or the product with the values.
    query: Node
    keys: Reading
    values: Reading
    steps: Sequence[Node] = ()  # If it is written out, the ops from the scores to the probabilities, both included.


def find_attention(nodes: Iterable[Node], stored: Stored) -> list[CachedAttention]:
    found = []
    for op in (Op(node, stored) for node in nodes):
        is_fused = op.is_(aten.scaled_dot_product_attention)
        if (is_fused or op.is_(Kind.MATMUL)) and all(is_static(each) and each.numel() for each in op.tensors):
            attention = _fused(op) if is_fused else _written_out(op)
            if attention and _is_regular(attention):
                found.append(attention)
    return found


def _fused(op: Op) -> CachedAttention | None:
    keys, values = (reading_of(op[name], op.shape[:-2], op.stored) for name in ("key", "value"))
    return CachedAttention(op.node, op["query"], keys, values) if keys and values and not op["dropout_p"] else None


def _written_out(op: Op) -> CachedAttention | None:
    if min(Op(each).rank for each in op.args) < 2 or not (values := reading_of(op.args[1], op.shape[:-2], op.stored)):
        return None
    after = _steps_back(op.args[0], lambda step: step.all_input_nodes[:1] if changes_no_value(Op(step)) else [])
    softmax = Op(after[0])
    if not softmax.is_(Kind.SOFTMAX) or softmax.dims != [softmax.rank - 1]:
        return None
    steps = [*_steps_back(softmax["self"], _scores_of), *after]
    scores = Op(steps[0])
    if not scores.is_(Kind.MATMUL) or any(len(readers(step)) != 1 for step in steps):
        return None
    if min(Op(each).rank for each in scores.args) < 2 or any(shape_of(n)[-2:] != scores.shape[-2:] for n in steps):
        return None
    keys = reading_of(scores.args[1], scores.shape[:-2], op.stored, is_transposed=True)
    is_alike = all(math.prod(shape_of(step)) == scores.value.numel() for step in steps)
    return CachedAttention(op.node, scores.args[0], keys, values, steps) if keys and is_alike else None


def _steps_back(node: Node, sources: Callable[[Node], Sequence[Node]]) -> list[Node]:
    steps = [node]
    while len(found := sources(steps[0])) == 1:
        steps.insert(0, found[0])
    return steps


def _scores_of(step: Node) -> list[Node]:
    """The operands through which a product's result reaches an op that works on each score alone."""
    if changes_no_value(Op(step)):
        return step.all_input_nodes[:1]
    if not is_op(step, Kind.POINTWISE):
        return []
    alike = [each for each in step.all_input_nodes if is_float_tensor(each) and shape_of(each) == shape_of(step)]
    return [each for each in alike if is_op(_steps_back(each, _scores_of)[0], Kind.MATMUL)] if alike[1:] else alike


def changes_no_value(op: Op) -> bool:
    is_idle_dropout = op.is_(aten.dropout) and not (op["train"] and op["p"])
    return is_idle_dropout or (op.is_(Kind.COPY | Kind.CAST | Kind.RESHAPE) and op.dtype.is_floating_point)


def readers(node: Node) -> list[Node]:
    return [user for user in node.users if not is_op(user, aten._assert_tensor_metadata)]


def _is_regular(attention: CachedAttention) -> bool:
    """Keys and values pair up, and each head has a query of its own."""
    keys, values, heads = attention.keys, attention.values, math.prod(shape_of(attention.last)[:-2])
    if any(map(is_pinned, (attention.last, *attention.steps))) or bool(keys.write) != bool(values.write):
        return False
    return keys.repeats == values.repeats and math.prod(shape_of(attention.query)[:-2]) == heads
