"""Answers, without the work, small questions that ExecuTorch asks for each weight or after each pass."""

from __future__ import annotations

import functools
from typing import Any

from torch.fx import GraphModule

from etnpu._compat.private.torch import FakeTensor
from etnpu.exir.speed.gate import Function


def once_for_each_layout(stock: Function) -> Function:
    """Extends `dim_order_from_stride`, which defines a class in each call."""
    remembered = functools.cache(stock)

    def dim_order(*sizes: Any) -> Any:
        is_static = all(type(size) is int for each in sizes for size in each)
        return remembered(*map(tuple, sizes)) if is_static else stock(*sizes)

    return dim_order


def unless_without_symbols(stock: Function) -> Function:
    """Extends `_get_updated_range_constraints`, which asks every value of the graph for the mode that they share."""

    def range_constraints(module: GraphModule, *old: Any) -> Any:
        values = (node.meta.get("val") for node in module.graph.nodes)
        first = next((value for value in values if isinstance(value, FakeTensor)), None)
        symbols = first.fake_mode.shape_env if first is not None else None
        return {} if symbols is not None and not symbols.var_to_range else stock(module, *old)

    return range_constraints
