"""The roots of sums of squares that models write out, and that `normalize`, `std` and distances decompose into."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from etnpu._compat.private.torch import OpOverload
from etnpu.backends.qualcomm._passes.ops.registry import rule
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.rewrite.rule import Stage
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, is_static

aten = torch.ops.aten

_SMALLEST_DIVISOR = 2.0**-12  # Well inside fp16's normal range.
_MOST_SQUARES = 2**15  # Of at most 1 each, whose sum fp16 holds.
_LONGEST_CHAIN = 8  # Ops from a root back to its squares.


@dataclass(frozen=True)
class _Term:
    """`factor * sum(x * x, dims)`"""

    x: Node
    axes: tuple[int, ...] | None  # The dim of `x` that each of the term's dims is. None after a view.
    dims: tuple[int, ...] = ()
    factor: float = 1.0


@dataclass(frozen=True)
class _Radicand:
    """`max(sum(terms) + added, least)`"""

    terms: tuple[_Term, ...]
    added: float = 0.0
    least: float = 0.0

    def times(self, factor: float) -> _Radicand:
        terms = tuple(replace(term, factor=term.factor * factor) for term in self.terms)
        return _Radicand(terms, self.added * factor, self.least * factor)

    def reduced(self, op: Op) -> _Radicand | None:
        if self.least or not op.source.rank:
            return None
        dims, terms = {dim % op.source.rank for dim in op.get("dim") or range(op.source.rank)}, []
        for term in self.terms:
            if term.axes is None:
                return None
            kept = term.axes if op.get("keepdim") else tuple(a for at, a in enumerate(term.axes) if at not in dims)
            terms.append(replace(term, axes=kept, dims=tuple({*term.dims, *(term.axes[dim] for dim in dims)})))
        count = op.source.value.numel() // op.value.numel()
        return _Radicand(tuple(terms), self.added * count).times(1 / count if op.is_(aten.mean) else 1)

    def with_number(self, op: Op, number: float) -> _Radicand | None:
        if op.is_(aten.add):
            return replace(self, added=self.added + number, least=self.least and self.least + number)
        if op.is_(aten.clamp, aten.maximum):
            return replace(self, least=max(self.least, number))
        if op.is_(aten.div) and op.number("other") is not None and not op.get("rounding_mode"):
            return self.times(1 / number)
        return self.times(number) if op.is_(aten.mul) else None


def _radicand(op: Op, reach: int = _LONGEST_CHAIN) -> _Radicand | None:
    """Reads `op` backwards, through sums, views and arithmetic with numbers."""
    if not (reach and op.name and is_static(op.node.meta["val"]) and op.value.numel() and op.is_float):
        return None
    if op.is_(aten.mul) and op["self"] is op["other"]:
        x = op.source.source if op.source.is_(aten.abs) else op.source
        return _Radicand((_Term(x.node, tuple(range(x.rank))),))
    if op.is_(aten.sum, aten.mean):
        return (inner := _radicand(op.source, reach - 1)) and inner.reduced(op)
    if op.is_(aten.view_copy, aten.unsqueeze_copy, aten.squeeze_copy):
        inner = _radicand(op.source, reach - 1)
        return inner and replace(inner, terms=tuple(replace(term, axes=None) for term in inner.terms))
    return _combined(op, reach) if op.is_(aten.add, aten.mul, aten.div, aten.clamp, aten.maximum) else None


def _combined(op: Op, reach: int) -> _Radicand | None:
    names = ("self", "min") if op.is_(aten.clamp) else ("self", "other")
    numbers = [number for name in names if (number := op.number(name)) is not None]
    tensors = [op.operand(name) for name in names if isinstance(op[name], Node) and op.number(name) is None]
    parts = [part for each in tensors if each.shape == op.shape and (part := _radicand(each, reach - 1))]
    if len(numbers) == len(parts) == 1 and 0 < numbers[0] < math.inf and op.get("max") is None:
        return parts[0].with_number(op, numbers[0])
    if len(parts) == 2 and op.is_(aten.add) and not any(part.least for part in parts):
        return _Radicand(parts[0].terms + parts[1].terms, parts[0].added + parts[1].added)
    return None


def _is_root_of_squares(op: Op) -> bool:
    is_root = not op.is_(aten.pow) or (op.number("exponent") == -0.5 and op.source.shape == op.shape)
    return is_root and op.is_float and _radicand(op.source) is not None


def _written_out_norms(x: Tensor) -> list[Tensor]:
    x = x * 300
    centred = x - x.mean(-1, keepdim=True)
    return [
        centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt(),
        x * (x * x).sum(0).clamp(min=1e-4).rsqrt(),
        x * (x.square().mean(0).mean(0) + 1e-6) ** -0.5,
        (x[0] ** 2 + 3 * x[1] ** 2) ** 0.5,
    ]


@rule(
    *(aten.sqrt, aten.rsqrt, aten.pow),
    when=_is_root_of_squares,
    at=Stage.ENCODED,
    on=Trait.ROUNDS_FLOATS,
    why=MISSING_FORM.wrong_values,
    samples=[
        sample(_written_out_norms, (4, 16), modes="fp16"),
        sample(
            lambda x: (F.normalize(y := x * 300), F.cosine_similarity(y, y.flip(0) + y), y.std()), (4, 16), modes="fp16"
        ),
    ],
)
def root_of_squares(op: Op, build: Builder) -> Node | None:
    """In fp16, squares overflow from 256 on. A norm is taken of values that are divided by their largest."""
    if (radicand := _radicand(op.source)) is None:
        return None
    factor = max(term.factor for term in radicand.terms)
    radicand = radicand.times(1 / factor)
    added, least = math.sqrt(radicand.added), math.sqrt(radicand.least)

    def reduced(reduce: OpOverload, x: Node, term: _Term) -> Node:
        return build.reshape(build(reduce, x, sorted(term.dims), True) if term.dims else x, op.shape)

    tops = (reduced(aten.amax.default, build(aten.abs.default, term.x), term) for term in radicand.terms)
    top = functools.reduce(functools.partial(build, aten.maximum.default), tops)
    count = sum(Op(term.x).value.numel() for term in radicand.terms) // op.value.numel()
    top = build.times(top, math.sqrt(max(1, count / _MOST_SQUARES)))
    top = build(aten.clamp.default, top, max(added, least, _SMALLEST_DIVISOR))

    def square(value: Node | float, divisor: Node) -> Node:
        scaled = build(aten.div.Tensor, value, divisor)
        return build(aten.mul.Tensor, scaled, scaled)

    sums = [square(added, top)] if added else []
    for term in radicand.terms:
        divisor = build.reshape(top, [1 if dim in term.dims else size for dim, size in enumerate(Op(term.x).shape)])
        sums.append(build.times(reduced(aten.sum.dim_IntList, square(term.x, divisor), term), term.factor))
    total = functools.reduce(functools.partial(build, aten.add.Tensor), sums)
    total = build(aten.maximum.default, total, square(least, top)) if least else total
    root = build(aten.mul.Tensor, build.times(build(aten.sqrt.default, total), math.sqrt(factor)), top)
    return root if op.is_(aten.sqrt) else build(aten.div.Tensor, 1.0, root)
