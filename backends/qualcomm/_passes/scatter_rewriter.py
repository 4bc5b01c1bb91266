"""What the scatter passes share: one reading of every overload, and a loop that applies rules to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etnpu.backends.qualcomm._passes.matching import same_shape
from etnpu.backends.transforms.rewrite.emitter import Emitter, arguments
from etnpu.exir.backend.reasons import is_pinned

aten = torch.ops.aten

MAX_RANK = 4
CANONICAL = (aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two)
LEGACY = (aten.scatter.reduce, aten.scatter.value_reduce)
_LEGACY_REDUCTIONS = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}


def shape_of(node: Node) -> list[int]:
    return list(node.meta["val"].shape)


@dataclass(frozen=True)
class Scatter:
    """`reduce` is None for an overwrite."""

    data: Node
    dim: int
    index: Node
    source: Any  # a tensor's node, or a number
    reduce: str | None = None
    include_self: bool = True

    @classmethod
    def of(cls, node: Node) -> Scatter:
        given = arguments(node)
        reduce = "sum" if "scatter_add" in node.target._schema.name else given.get("reduce")  # type: ignore[union-attr]
        return cls(
            given["self"],
            given["dim"] % max(given["self"].meta["val"].dim(), 1),
            given["index"],
            given["src"] if "src" in given else given["value"],
            reduce and _LEGACY_REDUCTIONS.get(reduce, reduce),
            given.get("include_self", True),
        )

    def but(self, **changes: Any) -> Scatter:
        return replace(self, **changes)

    @property
    def dtype(self) -> torch.dtype:
        return self.data.meta["val"].dtype

    @property
    def operands(self) -> list[Node]:
        """The tensors whose values reach the result."""
        return [self.data, self.source] if self.has_tensor_source() else [self.data]

    def has_tensor_source(self) -> bool:
        return isinstance(self.source, Node) and isinstance(self.source.meta["val"], torch.Tensor)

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


class QParams(NamedTuple):
    """The arguments of a per-tensor Q or DQ node."""

    scale: float
    zero_point: int
    quant_min: int
    quant_max: int
    dtype: torch.dtype

    @classmethod
    def of(cls, node: Node, op: str) -> QParams | None:
        if str(node.target) != f"quantized_decomposed.{op}_per_tensor.default":
            return None
        given = arguments(node)
        return cls(*(given[field] for field in cls._fields))

    def covers(self, value: float) -> bool:
        return self.quant_min <= round(value / self.scale) + self.zero_point <= self.quant_max

    def negated(self) -> QParams:
        return self._replace(zero_point=self.quant_min + self.quant_max - self.zero_point)


def result_encoding(node: Node) -> QParams | None:
    found = {QParams.of(user, "quantize") for user in node.users}
    return found.pop() if len(found) == 1 else None


class ScatterEmitter(Emitter):
    """In a quantized graph, gives each float tensor that it emits the encoding of the scatter's result."""

    def __init__(self, original: Node) -> None:
        super().__init__(original)
        self.encoding = result_encoding(original)
        self.scatters: list[Node] = []

    def __call__(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = super().__call__(op, *args, **kwargs)
        if op in CANONICAL:
            self.scatters.append(node)
        if self.encoding and node.meta["val"].is_floating_point():
            ops = torch.ops.quantized_decomposed
            codes = super().__call__(ops.quantize_per_tensor.default, node, *self.encoding)
            return super().__call__(ops.dequantize_per_tensor.default, codes, *self.encoding)
        return node

    def replace_with(self, result: Node) -> None:
        if self.encoding and QParams.of(result, "dequantize") and not result.users:
            # The original's own Q follows.
            for _ in ("dequantize", "quantize"):
                unused, result = result, result.all_input_nodes[0]
                self.graph.erase_node(unused)
        super().replace_with(result)

    def scatter(self, scatter: Scatter) -> Node:
        args = scatter.data, scatter.dim, scatter.index, scatter.source
        if scatter.reduce is None:
            return self(aten.scatter.src if scatter.has_tensor_source() else aten.scatter.value, *args)
        if scatter.reduce == "sum" and scatter.include_self:
            return self(aten.scatter_add.default, *args)
        return self(aten.scatter_reduce.two, *args, scatter.reduce, include_self=scatter.include_self)

    def reshape(self, node: Any, *shape: int) -> Any:
        if not isinstance(node, Node) or shape_of(node) == list(shape):
            return node
        return self(aten.reshape.default, node, list(shape))

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if node.meta["val"].dtype == dtype else self(aten._to_copy.default, node, dtype=dtype)

    def full(self, like: Node, value: Any, dtype: torch.dtype) -> Node:
        if all(isinstance(size, int) for size in shape_of(like)):
            return self(aten.full.default, shape_of(like), value, dtype=dtype)
        return self(aten.full_like.default, like, value, dtype=dtype)

    def around_dim(self, node: Any, dim: int) -> Any:
        """Merges the dims before `dim`, and those after it."""
        if not isinstance(node, Node):
            return node
        shape = shape_of(node)
        return self.reshape(node, math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))

    def flattened(self, scatter: Scatter, extra_offsets: torch.Tensor | int = 0) -> Scatter:
        """The same scatter on tensors of rank 1. It costs a constant as large as the index."""
        stride, offsets = flat_addressing(shape_of(scatter.data), scatter.dim, shape_of(scatter.index))
        offsets = (offsets + extra_offsets).flatten().to(torch.int32)
        index = self.reshape(self.cast(scatter.index, torch.int32), len(offsets))
        if stride != 1:
            index = self(aten.mul.Tensor, index, stride)
        if offsets.any():
            index = self(aten.add.Tensor, index, self.constant(offsets, "offsets"))
        data = self.reshape(scatter.data, math.prod(shape_of(scatter.data)))
        return scatter.but(data=data, dim=0, index=index, source=self.reshape(scatter.source, len(offsets)))


def flat_addressing(data_shape: Sequence[int], dim: int, index_shape: Sequence[int]) -> tuple[int, torch.Tensor]:
    """`(stride, offsets)` such that `index * stride + offsets` addresses the flattened data."""
    offsets = torch.zeros(tuple(index_shape), dtype=torch.int64)
    for d, size in enumerate(index_shape):
        if d != dim:
            trailing = [1] * (len(index_shape) - d - 1)
            offsets += torch.arange(size).view(size, *trailing) * math.prod(data_shape[d + 1 :])
    return math.prod(data_shape[dim + 1 :]), offsets


# Returns what replaces the scatter, or None, having emitted nothing, where it does not apply.
Rule = Callable[[Scatter, ScatterEmitter], Node | None]


def rewrite_scatters(graph_module: GraphModule, rules: Sequence[Rule]) -> bool:
    """Applies the first rule that fits to each scatter, and to the simpler scatters that it makes."""
    graph = graph_module.graph
    waiting = [node for op in (*CANONICAL, *LEGACY) for node in graph.find_nodes(op="call_function", target=op)]
    modified = False
    while waiting:
        node = waiting.pop()
        scatter, emit = Scatter.of(node), ScatterEmitter(node)
        for rule in rules:
            if is_pinned(node) and node.target in CANONICAL:
                break
            if result := rule(scatter, emit):
                emit.replace_with(result)
                waiting += emit.scatters
                modified = True
                break
    return modified
