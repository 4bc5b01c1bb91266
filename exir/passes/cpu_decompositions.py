"""Decompositions, into ops that have CPU kernels, of ops for which neither ExecuTorch nor torch has one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etnpu.exir.passes import cpu_ordering, cpu_pooling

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


def _index_reduce(
    data: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    spread = index.view([-1 if d == dim % source.dim() else 1 for d in range(source.dim())]).expand(source.shape)
    return scatter_reduce(data, dim, spread, source, reduce, include_self=include_self)


def _put(data: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return data.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(data.shape)


def _scatter_of(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The same view of the elements' positions says where the source goes."""

    def scatter(data: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _put(data, view(torch.arange(data.numel()).view(data.shape), *args, **kwargs), source.to(data.dtype))

    return scatter


def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


def _copysign(size: Tensor, sign: Tensor | float) -> Tensor:
    dtype = torch.result_type(size, sign)
    size = size.to(dtype if dtype.is_floating_point else torch.float32).abs()
    return torch.where(_signbit(sign if isinstance(sign, Tensor) else torch.full((), float(sign))), -size, size)


def _skipping_nan(choose: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: torch.where(a != a, b, torch.where(b != b, a, choose(a, b)))


def _in_double(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a formula that would overflow or cancel in the operands' own type."""

    def widened(*operands: Tensor) -> Tensor:
        dtype = torch.result_type(operands[0], operands[-1])
        return f(*(x.double() for x in operands)).to(dtype if dtype.is_floating_point else torch.float32)

    return widened


def _round(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


def _addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Tensor:
    """What `F.bilinear` calls. Each operand gets its unit dims, and the product is summed over others."""
    operands = [functools.reduce(torch.unsqueeze, sorted(added), x) for x, added in zip((a, b, c), dims)]
    every = list(range(operands[0].dim()))
    kept = [dim for dim in every if dim not in dims[3]]
    return torch.einsum(*(each for x in operands for each in (x, every)), kept)


def _gcd(a: Tensor, b: Tensor) -> Tensor:
    """Euclid's steps with the smaller of two remainders, which shrinks at least by the silver ratio."""
    steps = math.ceil(torch.iinfo(torch.result_type(a, b)).bits / math.log2(1 + math.sqrt(2))) + 1
    a, b = a.abs(), b.abs()
    for _ in range(steps):
        rest = a.fmod(b.clamp(min=1))
        a, b = torch.where(b == 0, a, b), torch.minimum(rest, b - rest)
    return a


def _like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *, dtype=None, **_: draw(x.shape, dtype=dtype or x.dtype)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.rand_like.default: _like(torch.rand),
    aten.randn_like.default: _like(torch.randn),
    aten.scatter_reduce.two: scatter_reduce,
    aten.scatter.reduce: _scatter_legacy_reduce,
    aten.scatter.value_reduce: _scatter_legacy_reduce,
    aten.index_reduce.default: _index_reduce,
    aten.put.default: _put,
    aten.diagonal_scatter.default: _scatter_of(torch.diagonal),
    aten.as_strided_scatter.default: _scatter_of(torch.as_strided),
    **{getattr(aten.__lshift__, each): torch.bitwise_left_shift for each in ("Tensor", "Scalar")},
    **{getattr(aten.__rshift__, each): torch.bitwise_right_shift for each in ("Tensor", "Scalar")},
    aten.signbit.default: _signbit,
    aten.copysign.Tensor: _copysign,
    aten.copysign.Scalar: _copysign,
    aten.fmax.default: _skipping_nan(torch.maximum),
    aten.fmin.default: _skipping_nan(torch.minimum),
    aten.exp2.default: lambda x: torch.pow(2.0, x),
    aten.erfc.default: _in_double(lambda x: 1 - x.erf()),
    aten.hypot.default: _in_double(lambda a, b: (a * a + b * b).sqrt()),
    aten.round.decimals: _round,
    aten.gcd.default: _gcd,
    aten.lcm.default: lambda a, b: (a.div(_gcd(a, b).clamp(min=1), rounding_mode="trunc") * b).abs(),
    aten.addbmm.default: _addbmm,
    aten._trilinear.default: _trilinear,
    **cpu_ordering.DECOMPOSITIONS,
    **cpu_pooling.DECOMPOSITIONS,
}
