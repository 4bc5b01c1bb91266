"""PyTorch's implicit changes of type, for the rules that make them explicit."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, names_of
from etnpu.exir.graph.op import Op, dtype_of, is_integer, is_tensor

aten = torch.ops.aten

ATEN_CASTS = tuple(getattr(aten, name) for name in names_of(Kind.CAST) if hasattr(aten, name))
COMPARISONS = aten.lt, aten.ge, aten.le, aten.gt, aten.eq, aten.ne
_OPERANDS = ("self", "other", "exponent", "min", "max")


def narrower_operands(op: Op) -> dict[str, Node]:
    """The masks among a pointwise op's integers or floats, and the integers among its floats."""
    operands = {name: op[name] for name in _OPERANDS if is_tensor(op.get(name))}
    if not isinstance(op.value, torch.Tensor) or all(dtype_of(n).is_floating_point for n in operands.values()):
        return {}
    return {name: n for name, n in operands.items() if _kind(dtype_of(n)) < _kind(_common_type(op))}


def promote(op: Op, build: Builder) -> Node:
    common = _common_type(op)
    return build.update(**{name: build.cast(node, common) for name, node in narrower_operands(op).items()})


def truncated(build: Builder, x: Node) -> Node:
    """Floats without their fractions, for a cast to integers that would round."""
    up, down = build(aten.ceil.default, x), build(aten.floor.default, x)
    return build(aten.where.self, build(aten.lt.Tensor, x, 0), up, down)


def _common_type(op: Op) -> torch.dtype:
    return torch.result_type(*map(_typed, op.args[:2])) if op.is_(*COMPARISONS) else op.dtype


def _typed(argument: Any) -> Any:
    """Something with the argument's type, for `torch.result_type`."""
    value = argument.meta["val"] if isinstance(argument, Node) else argument
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)


def _kind(dtype: torch.dtype) -> int:
    return 0 if dtype == torch.bool else 1 if is_integer(dtype) else 2
