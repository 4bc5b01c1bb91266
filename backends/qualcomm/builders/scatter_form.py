"""One reading of every overload of the scatter family, for its rules, its builder and its annotator."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, dtype_of, is_tensor, same_shape, shape_of

aten = torch.ops.aten

MAX_RANK = 4
HTP_DTYPES = (torch.float32, torch.float16, torch.int32, torch.int64)
CANONICAL = (aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two)
LEGACY = (aten.scatter.reduce, aten.scatter.value_reduce)
_LEGACY_REDUCTIONS = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}


@dataclasses.dataclass(frozen=True)
class Scatter:
    """`reduce` is None for an overwrite."""

    data: Node
    dim: int
    index: Node
    source: Any  # a tensor's node, or a number
    reduce: str | None = None
    include_self: bool = True

    @classmethod
    def of(cls, op: Op) -> Scatter:
        reduce = "sum" if op.is_(aten.scatter_add) else op.get("reduce")
        return cls(
            op["self"],
            op["dim"] % max(op.rank, 1),
            op["index"],
            op["src"] if "src" in op else op["value"],
            reduce and _LEGACY_REDUCTIONS.get(reduce, reduce),
            op.get("include_self", True),
        )

    def but(self, **changes: Any) -> Scatter:
        return dataclasses.replace(self, **changes)

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.data)

    @property
    def operands(self) -> list[Node]:
        """The tensors whose values reach the result."""
        return [self.data, self.source] if self.has_tensor_source() else [self.data]

    def has_tensor_source(self) -> bool:
        return is_tensor(self.source)

    def is_static(self) -> bool:
        sizes = [size for node in (self.index, *self.operands) for size in shape_of(node)]
        is_known = self.has_tensor_source() or not isinstance(self.source, Node)
        return is_known and all(isinstance(size, int) for size in sizes)

    def is_empty(self) -> bool:
        return statically_known_true(self.index.meta["val"].numel() == 0)

    def source_fits_index(self) -> bool:
        return self.has_tensor_source() and same_shape(shape_of(self.source), shape_of(self.index))

    def index_spans_data(self) -> bool:
        """Whether the index is as large as the data in every dim but `dim`."""
        return all(d == self.dim or m == n for d, (m, n) in enumerate(zip(shape_of(self.index), shape_of(self.data))))

    def built(self, build: Builder) -> Node:
        args = self.data, self.dim, self.index, self.source
        if self.reduce is None:
            return build(aten.scatter.src if self.has_tensor_source() else aten.scatter.value, *args)
        if self.reduce == "sum" and self.include_self:
            return build(aten.scatter_add.default, *args)
        return build(aten.scatter_reduce.two, *args, self.reduce, include_self=self.include_self)

    def flattened(self, build: Builder, extra_offsets: torch.Tensor | int = 0) -> Scatter:
        """The same scatter on tensors of rank 1. It costs a constant as large as the index."""
        stride, offsets = flat_addressing(shape_of(self.data), self.dim, shape_of(self.index))
        offsets = (offsets + extra_offsets).flatten().to(torch.int32)
        index = build.times(build.reshape(build.cast(self.index, torch.int32), offsets.shape), stride)
        if offsets.any():
            index = build(aten.add.Tensor, index, build.constant(offsets, "offsets"))
        data = build.reshape(self.data, [math.prod(shape_of(self.data))])
        source = build.reshape(self.source, offsets.shape) if self.has_tensor_source() else self.source
        return self.but(data=data, dim=0, index=index, source=source)


def flat_addressing(data_shape: Sequence[int], dim: int, index_shape: Sequence[int]) -> tuple[int, torch.Tensor]:
    """`(stride, offsets)` such that `index * stride + offsets` addresses the flattened data."""
    offsets = torch.zeros(tuple(index_shape), dtype=torch.int64)
    for d, size in enumerate(index_shape):
        if d != dim:
            trailing = [1] * (len(index_shape) - d - 1)
            offsets += torch.arange(size).view(size, *trailing) * math.prod(data_shape[d + 1 :])
    return math.prod(data_shape[dim + 1 :]), offsets


def unique_index(*shape: int, below: int) -> Callable[[], torch.Tensor]:
    """For samples: no position is repeated along the last dim."""
    return lambda: torch.rand(*shape[:-1], below).argsort(-1)[..., : shape[-1]].contiguous()
