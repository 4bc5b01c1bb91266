"""Decompositions, into ops that have CPU kernels, of ops for which neither ExecuTorch nor torch has one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

_COMBINE = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}
_LONGEST_DIM = 2**31


def scatter_reduce(
    data: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if statically_known_true(index.numel() == 0):
        return data.clone()
    if data.dtype == torch.bool:
        logical = {"sum": "amax", "prod": "amin"}.get(reduce, reduce)
        return scatter_reduce(data.int(), dim, index, source.int(), logical, include_self=include_self) != 0
    if 0 in (data.dim(), index.dim(), source.dim()):
        flat, index, source = (torch.atleast_1d(tensor) for tensor in (data, index, source))
        return scatter_reduce(flat, 0, index, source, reduce, include_self=include_self).view(data.shape)

    dim, index = dim % data.dim(), index.long()
    source = source[tuple(slice(size) for size in index.shape)]
    if reduce in _COMBINE:
        reduced = _scatter_combined(data, dim, index, source, _COMBINE[reduce])
        if not include_self:
            return reduced
        return torch.where(_hits(data, dim, index) > 0, _COMBINE[reduce](data, reduced), data)

    total = (data if include_self else data.scatter(dim, index, 0)).scatter_add(dim, index, source)
    if reduce == "sum":
        return total
    count = (_hits(data, dim, index) + int(include_self)).clamp(min=1).to(data.dtype)
    return total / count if data.is_floating_point() else total.div(count, rounding_mode="floor")


def _hits(data: Tensor, dim: int, index: Tensor) -> Tensor:
    return torch.zeros_like(data, dtype=torch.int32).scatter_add(dim, index, torch.ones_like(index, dtype=torch.int32))


def _scatter_combined(
    data: Tensor, dim: int, index: Tensor, source: Tensor, combine: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Overwrites each indexed element with the combination of its sources, in O(n log n).

    Sorting makes equal indices a run. A doubling scan then leaves each run's result at its end.
    """
    length = index.shape[dim]
    index, order = index.topk(length, dim)
    values = source.gather(dim, order)
    position = torch.arange(length)
    along_dim = [-1 if d == dim else 1 for d in range(index.dim())]
    step = 1
    while step < _LONGEST_DIM and not statically_known_true(step >= length):
        earlier = (position - step).clamp(min=0)
        in_run = (index.index_select(dim, earlier) == index) & (position >= step).view(along_dim)
        values = torch.where(in_run, combine(values, values.index_select(dim, earlier)), values)
        step *= 2

    # All but the end of a run go to a spare slot, so that the result does not depend on the order of writes.
    following = index.index_select(dim, (position + 1) % length)
    ends_run = (following != index) | (position + 1 == length).view(along_dim)
    size = data.shape[dim]
    padded = torch.cat([data, data.narrow(dim, 0, 1)], dim)
    return padded.scatter(dim, torch.where(ends_run, index, torch.full_like(index, size)), values).narrow(dim, 0, size)


def _scatter_legacy_reduce(data: Tensor, dim: int, index: Tensor, source: Tensor | float, *, reduce: str) -> Tensor:
    if not isinstance(source, Tensor):
        source = torch.full_like(index, source, dtype=data.dtype)
    return scatter_reduce(data, dim, index, source, {"add": "sum", "multiply": "prod"}[reduce])


def adaptive_avg_pool3d(x: Tensor, output_size: list[int]) -> Tensor:
    """The mean of a box is the mean along each of its dims in turn."""
    for dim, count in enumerate(output_size, x.dim() - 3):
        size = x.shape[dim]
        windows = [(i * size // count, ((i + 1) * size + count - 1) // count) for i in range(count)]
        x = torch.cat([x.narrow(dim, start, end - start).mean(dim, keepdim=True) for start, end in windows], dim)
    return x


def _like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *, dtype=None, **_: draw(x.shape, dtype=dtype or x.dtype)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.rand_like.default: _like(torch.rand),
    aten.randn_like.default: _like(torch.randn),
    aten._adaptive_avg_pool3d.default: adaptive_avg_pool3d,
    aten.scatter_reduce.two: scatter_reduce,
    aten.scatter.reduce: _scatter_legacy_reduce,
    aten.scatter.value_reduce: _scatter_legacy_reduce,
}
