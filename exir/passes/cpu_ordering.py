"""Decompositions of the sorts, searches and scans that have no CPU kernel. Each takes O(n log n)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

ALWAYS_STABLE = 16  # Eager's sorts are stable up to this length, whether or not that is asked for.


def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    """Stable, which `topk` is not: a second one orders the positions within each run of equal values."""
    if not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    size = x.shape[dim]
    values, order = (x.int() if x.dtype == torch.bool else x).topk(size, dim, descending)
    before = values.index_select(dim, (torch.arange(size) - 1).clamp(min=0))
    runs = ((values != before) & ((values == values) | (before == before))).cumsum(dim)
    order = order.gather(dim, (runs * size + order).topk(size, dim, largest=False).indices)
    return x.gather(dim, order), order


def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The lower of the middle values, or the first NaN."""
    values, order = _sort(x, dim)
    if not x.dim():
        return values, order
    middle = order.narrow(dim, (x.shape[dim] - 1) // 2, 1)
    has_nan, first_nan = (x != x).int().max(dim, keepdim=True)
    position = torch.where(has_nan > 0, first_nan, middle)
    return _squeezed(x.gather(dim, position), position, dim, keepdim)


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if not x.is_floating_point():
        raise ValueError("among equal integers, eager's index follows no rule: take it from sort(stable=True)")
    values, order = _sort(x, dim)
    if not x.dim():
        return values, order
    return _squeezed(values.narrow(dim, k - 1, 1), order.narrow(dim, k - 1, 1), dim, keepdim)


def is_mode_index_arbitrary(x: Tensor, dim: int) -> bool:
    return not x.is_floating_point() and x.dim() > 0 and x.shape[dim] > ALWAYS_STABLE


def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The end of the first of the longest runs in a sort."""
    if is_mode_index_arbitrary(x, dim):
        raise ValueError(
            f"in more than {ALWAYS_STABLE} integers, eager's index of a mode follows no rule: take it from "
            "(x == values).int().argmax(dim)"
        )
    values, order = _sort(x, dim)
    if not x.dim():
        return values, order
    place = torch.arange(x.shape[dim]).view([-1 if d == dim % x.dim() else 1 for d in range(x.dim())])
    before = values.index_select(dim, (place.flatten() - 1).clamp(min=0))
    last = (place - scan(torch.where(values != before, place, 0), dim, torch.maximum)).argmax(dim, keepdim=True)
    return _squeezed(values.gather(dim, last), order.gather(dim, last), dim, keepdim)


def _squeezed(value: Tensor, position: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return (value, position) if keepdim else (value.squeeze(dim), position.squeeze(dim))


def _histc(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    x = x.flatten()
    if low == high:
        slack = (x.amin(0) == x.amax(0)).to(x.dtype)
        low, high = x.amin(0) - slack, x.amax(0) + slack
    is_inside = (x >= low) & (x <= high)
    place = torch.where(is_inside, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).scatter_add(0, place, is_inside.to(x.dtype))


def searchsorted(
    ordered: Tensor,
    values: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search that settles one bit of each position at a time."""
    ordered = ordered if sorter is None else ordered.gather(-1, sorter)
    sought, size = values.flatten() if ordered.dim() == 1 else values, int(ordered.shape[-1])
    found = torch.zeros_like(sought, dtype=torch.int64)
    for bit in reversed(range(size.bit_length())):
        further = found + 2**bit
        passed = ordered.gather(-1, further.clamp(max=size) - 1)
        is_too_far = passed > sought if right or side == "right" else passed >= sought
        found = torch.where(is_too_far | (further > size), found, further)
    return found.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


def scan(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    size = int(x.shape[dim]) if x.dim() else 1
    for step in (2**bit for bit in range(math.ceil(math.log2(size or 1)))):
        later = combine(x.narrow(dim, 0, size - step), x.narrow(dim, step, size - step))
        x = torch.cat([x.narrow(dim, 0, step), later], dim)
    return x.clone()


def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return scan(x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)), dim, torch.mul)


def _cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    reverse = torch.neg if x.is_floating_point() else torch.bitwise_not
    values, positions = reverse(x).cummin(dim)
    return reverse(values), positions


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.median.dim: _median,
    aten.median.default: lambda x: _median(x.flatten(), 0)[0],
    aten.kthvalue.default: _kthvalue,
    aten.mode.default: _mode,
    aten.histc.default: _histc,
    aten.searchsorted.Tensor: searchsorted,
    aten.cumprod.default: _cumprod,
    aten.logcumsumexp.default: lambda x, dim: scan(x, dim, torch.logaddexp),
    aten.cummax.default: _cummax,
}
