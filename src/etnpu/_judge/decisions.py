"""Outputs that are decisions about other values: the index of a maximum, the order of a sort, a threshold.

Rounding changes a decision between near-equal values, so two decisions are as far apart as the values behind them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node, map_arg

from etnpu._judge.error import peak, relative_error
from etnpu._verify import graphs
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op

_MOVES = Kind.RESHAPE | Kind.PERMUTE | Kind.SLICE
_INDICES = {"argmax", "argmin", "argsort"}
_VALUES_AND_INDICES = {"topk", "sort", "max", "min", "kthvalue", "median"}
_THRESHOLDS = {"gt", "ge", "lt", "le"}


def behind(output: Node) -> list[Node]:
    """`output`, and the nodes before it back to the first that does more than move or cast a value."""
    chain = [output]
    while is_op(chain[-1], Kind.COPY | Kind.CAST | _MOVES):
        chain.append(chain[-1].all_input_nodes[0])
    return chain


@dataclass(frozen=True)
class Decision:
    chain: list[Node]

    @classmethod
    def of(cls, output: Node) -> Decision | None:
        chain = behind(output)
        last, op = chain[-1], graphs.producer(chain[-1])
        is_second = last.target is operator.getitem and last.args[1] == 1
        if Op(op).base_name not in (_VALUES_AND_INDICES if is_second else _INDICES | _THRESHOLDS):
            return None
        return cls(chain) if op.all_input_nodes[0].meta["val"].is_floating_point() else None

    @property
    def op(self) -> Node:
        return graphs.producer(self.chain[-1])

    @property
    def reads(self) -> set[Node]:
        """The nodes whose eager values `distance` needs."""
        return {*self.chain, *(source for node in (*self.chain[:-1], self.op) for source in node.all_input_nodes)}

    def scale(self, values: Mapping[Node, Any]) -> float:
        return max(peak(values[node]) for node in self.op.all_input_nodes)

    def distance(self, got: Any, other: torch.Tensor, values: Mapping[Node, Any], scale: float) -> float:
        if not isinstance(got, torch.Tensor) or got.shape != other.shape:
            return math.inf
        first, second = self._before_moves(got, values), self._before_moves(other, values)
        if Op(self.op).base_name in _THRESHOLDS:
            sides: Any = map_arg(self.op.args[:2], values.__getitem__)
            margins = (sides[0] - sides[1]).where(first != second, 0)
            return relative_error(margins, torch.zeros_like(margins), scale=scale)
        picked = [self._picked(each, values, is_whole=got.numel() == first.numel()) for each in (first, second)]
        return math.inf if any(each is None for each in picked) else relative_error(*picked, scale=scale)

    def _before_moves(self, output: torch.Tensor, values: Mapping[Node, Any]) -> torch.Tensor:
        """The op's own result, with eager's wherever the output has none of it."""
        result = values[self.chain[-1]].clone(memory_format=torch.contiguous_format)
        places = torch.arange(result.numel()).view(result.shape)
        for node in reversed(self.chain[:-1]):
            if is_op(node, _MOVES):
                places = node.target(places.contiguous(), *map_arg(node.args[1:], values.__getitem__))  # type: ignore[operator]
        result.view(-1)[places.flatten()] = output.flatten().to(result.dtype)
        return result

    def _picked(self, indices: torch.Tensor, values: Mapping[Node, Any], *, is_whole: bool) -> torch.Tensor | None:
        """None for indices that are out of range, or that pick one value twice."""
        scores = values[self.op.all_input_nodes[0]]
        dim = self.op.normalized_arguments(torch.nn.Module(), normalize_to_only_use_kwargs=True).kwargs["dim"]  # type: ignore[union-attr]
        if dim is None or not scores.dim():
            scores, indices, dim = scores.flatten(), indices.flatten(), 0
        elif indices.dim() < scores.dim():
            indices = indices.unsqueeze(dim % scores.dim())
        repeats = is_whole and (indices.sort(dim).values.diff(dim=dim) == 0).any()
        if repeats or (indices < 0).any() or (indices >= scores.shape[dim]).any():
            return None
        return scores.gather(dim, indices)
