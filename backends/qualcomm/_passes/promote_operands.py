"""Makes PyTorch's implicit type promotion explicit.

Stock gives a number the type of the tensor beside it, so `mask * 5` multiplies by True and `i < 0.5` compares with 0.
And the quantizer skips an operand that is not float, which leaves `x * mask` half quantized and on the CPU.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule, Node

from etnpu.backends.transforms.rewrite.rules import (
    DialectEmitter,
    apply_rules,
    base_name,
    dtype_of,
    is_dequantized,
    is_integer,
    is_tensor,
)

aten = torch.ops.aten

LARGEST_EXPONENT = 8

_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "maximum", "minimum", "add_", "sub_", "mul_", "div_")
# How to round a bound so that an integer compares with it in the same way.
_COMPARISONS = {"lt": math.ceil, "ge": math.ceil, "le": math.floor, "gt": math.floor, "eq": None, "ne": None}


class PromoteOperands(ExportPass):
    def call(self, graph_module: GraphModule) -> PassResult:
        rules = {
            **dict.fromkeys(_ARITHMETIC, _promote_arithmetic),
            **dict.fromkeys(_COMPARISONS, _promote_comparison),
            **dict.fromkeys(("to", "_to_copy", "type_as"), _compare_with_zero),
            **dict.fromkeys(("pow", "square"), _power),
            "where": lambda node, emit: _cast_operands(node, emit, (1, 2), dtype_of(node)),
        }
        return PassResult(graph_module, apply_rules(graph_module, rules))


def _promote_arithmetic(node: Node, emit: DialectEmitter) -> Node | None:
    return _cast_operands(node, emit, (0, 1), dtype_of(node))


def _power(node: Node, emit: DialectEmitter) -> Node | None:
    """HTP has no integer power. This runs before stock makes a tensor of the exponent."""
    base, exponent = (*node.args, 2)[:2]
    if not is_integer(dtype_of(node)) or not isinstance(exponent, int) or not 2 <= exponent <= LARGEST_EXPONENT:
        return _promote_arithmetic(node, emit)
    result = base = emit.cast(base, dtype_of(node))  # type: ignore[arg-type]
    for _ in range(exponent - 1):
        result = emit(aten.mul.Tensor, result, base)
    return result


def _promote_comparison(node: Node, emit: DialectEmitter) -> Node | None:
    tensor, other = node.args
    if not is_tensor(tensor):
        return None
    if isinstance(other, float) and is_integer(dtype_of(tensor)):
        rounded = math.trunc if other.is_integer() else _COMPARISONS[base_name(node)]
        limits = torch.iinfo(torch.int32 if dtype_of(tensor) == torch.int64 else dtype_of(tensor))
        if rounded and limits.min <= other <= limits.max:  # Exact, where a cast to fp16 is not.
            node.update_arg(1, rounded(other))
            return node
    return _cast_operands(node, emit, (0, 1), torch.result_type(*map(_value, node.args)))


def _cast_operands(node: Node, emit: DialectEmitter, places: tuple[int, ...], common: torch.dtype) -> Node | None:
    operands: dict[int, Any] = {at: node.args[at] for at in places if at < len(node.args) and is_tensor(node.args[at])}
    widened = {at: n for at, n in operands.items() if _kind(dtype_of(n)) < _kind(common)}
    for at, operand in widened.items():
        node.update_arg(at, emit.cast(operand, common))
    return node if widened else None


def _compare_with_zero(node: Node, emit: DialectEmitter) -> Node | None:
    """HTP casts a float to bool by rounding it. This runs early so that the zero is quantized with the float."""
    source: Node = node.args[0]  # type: ignore[assignment]
    if dtype_of(node) != torch.bool or not dtype_of(source).is_floating_point or is_dequantized(source):
        return None
    return emit(aten.ne.Tensor, source, 0)


def _kind(dtype: torch.dtype) -> int:
    return 0 if dtype == torch.bool else 1 if is_integer(dtype) else 2


def _value(argument: Any) -> Any:
    """Something with the argument's type, for `torch.result_type`."""
    value = argument.meta["val"] if isinstance(argument, Node) else argument
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)
