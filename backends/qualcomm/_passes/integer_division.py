"""Expresses integer division and remainders by `floor_divide`, which has an exact builder.

Stock divides in floating point. That is wrong above 2,048 in fp16, and leaves a float where an index is expected.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from etnpu.backends.transforms.rewrite.emitter import arguments
from etnpu.backends.transforms.rewrite.rules import (
    DialectEmitter,
    apply_rules,
    base_name,
    dtype_of,
    is_integer,
    is_tensor,
)

aten = torch.ops.aten


def lower_integer_division(module: GraphModule) -> bool:
    """Runs before each stock pass that divides in floating point, so that it meets no integers."""
    return apply_rules(module, dict.fromkeys(("div", "floor_divide", "remainder", "fmod"), _lower))


def _lower(node: Node, emit: DialectEmitter) -> Node | None:
    name, dtype, operands = base_name(node), dtype_of(node), node.args[:2]
    if not is_integer(dtype) or any(isinstance(n, Node) and not is_tensor(n) for n in operands):
        return None
    wide = dtype if dtype == torch.int64 else torch.int32
    if name == "floor_divide" and all(isinstance(n, Node) and dtype_of(n) == wide for n in operands):
        return None
    a, b = (emit.cast(emit.tensor(operand, wide), wide) for operand in operands)

    result = emit(aten.floor_divide.default, a, b)
    if name == "fmod" or arguments(node).get("rounding_mode") == "trunc":
        # The floor is one too low where the quotient is negative and not whole.
        is_inexact = emit(aten.ne.Tensor, emit(aten.mul.Tensor, result, b), a)
        is_low = emit(aten.logical_and.default, emit(aten.lt.Tensor, result, 0), is_inexact)
        result = emit(aten.where.self, is_low, emit(aten.add.Tensor, result, 1), result)
    if name in ("remainder", "fmod"):
        result = emit(aten.sub.Tensor, a, emit(aten.mul.Tensor, result, b))
    return emit.cast(result, dtype)
