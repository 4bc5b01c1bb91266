"""Lets exir lower and serialize tensors whose sizes depend on the data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from etnpu.exir.graph.op import Op, is_static

_TYPICAL_SIZE = 2  # Any but 0 and 1 orders the dims alike.


def has_data_dependent_size(node: Node) -> bool:
    return any(free_unbacked_symbols(tensor) for tensor in Op(node).tensors if not is_static(tensor))


def for_a_typical_size(dim_order_from_stride: Callable[..., Any]) -> Callable[..., Any]:
    """exir sorts strides, and cannot tell whether `4 * n` is less than 4."""

    @functools.wraps(dim_order_from_stride)
    def dim_order(stride: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        return dim_order_from_stride(tuple(map(_typical, stride)), *args, **kwargs)

    return dim_order


def _typical(step: Any) -> Any:
    if not isinstance(step, torch.SymInt) or not free_unbacked_symbols(step):
        return step
    return int(step.node.expr.subs(dict.fromkeys(step.node.expr.free_symbols, _TYPICAL_SIZE)))


def fake_slice_copy(fake_mode: Any, _op: Any, *args: Any, **kwargs: Any) -> Any:
    """torch can slice a fake tensor by bounds that depend on the data, but not with the op that exir makes of that."""
    if not any(isinstance(each, torch.SymInt) and free_unbacked_symbols(each) for each in (*args, *kwargs.values())):
        return NotImplemented
    with fake_mode:
        view = torch.ops.aten.slice.Tensor(*args, **kwargs)
        copy = view.clone(memory_format=torch.contiguous_format)
    pending = fake_mode.shape_env.pending_fresh_unbacked_symbols
    pending[:] = [
        symbol for symbol in pending if symbol not in free_unbacked_symbols(view) - free_unbacked_symbols(copy)
    ]
    return copy
