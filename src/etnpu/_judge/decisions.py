"""Outputs that are decisions about other values: the index of a maximum, the order of a sort, a threshold, a rounding.

Rounding changes a decision between near-equal values, so two decisions are as far apart as the values behind them.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from etnpu._judge.error import relative_error
from etnpu._judge.survey import unmasked_peak
from etnpu._runner import is_real
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op, dtype_of, is_float_tensor, is_integer, same_shape
from etnpu.exir.partition import tuple_producer

aten = torch.ops.aten

_SLACK = 0.25  # by which undoing the ops after a decision may miss a whole number
_MOVES = Kind.RESHAPE | Kind.PERMUTE | Kind.SLICE
_INDICES = {"argmax", "argmin", "argsort"}
_VALUES_AND_INDICES = {"topk", "sort", "max", "min", "kthvalue", "median"}
_THRESHOLDS = {"gt", "ge", "lt", "le"}
# From a result to the ends of the values that round to it.
_ROUNDINGS: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "round": lambda r: (r - 0.5, r + 0.5),
    "floor": lambda r: (r, r + 1),
    "ceil": lambda r: (r - 1, r),
    "trunc": lambda r: (r - (r <= 0).double(), r + (r >= 0).double()),
    "sign": lambda r: (torch.where(r < 0, -math.inf, 0.0), torch.where(r > 0, math.inf, 0.0)),
}
# From a result and the other operand to the first one.
_INVERSES: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "add": operator.sub,
    "sub": operator.add,
    "rsub": lambda result, other: other - result,
    "mul": operator.truediv,
    "div": operator.mul,
    "neg": lambda result, _: -result,
    "logical_not": lambda result, _: 1 - result,
    "bitwise_not": lambda result, _: 1 - result,
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), lambda result, _: result),
}


@dataclass(frozen=True)
class Decision:
    """`chain` leads from the output back to the decision, through ops that can be undone."""

    chain: list[Node]

    @classmethod
    def of(cls, output: Node) -> Decision | None:
        """The earliest, since the cast in `x.round().int()` decides nothing."""
        chain, found = [output], None
        while True:
            found = cls(list(chain)) if _decides(chain[-1]) else found
            if (source := _undone(Op(chain[-1]))) is None:
                return found
            chain.append(source)

    @property
    def op(self) -> Op:
        return Op(tuple_producer(self.chain[-1]) or self.chain[-1])

    @property
    def reads(self) -> set[Node]:
        """The nodes whose eager values `distance` needs."""
        return {*self.chain, *(source for node in (*self.chain[:-1], self.op.node) for source in node.all_input_nodes)}

    def scale(self, values: Mapping[Node, Any]) -> float:
        floats = (values[node] for node in self.op.node.all_input_nodes if is_real(values[node]))
        return max(map(unmasked_peak, floats), default=0.0)

    def distance(self, got: Any, other: Tensor, values: Mapping[Node, Any], scale: float) -> float:
        if not isinstance(got, Tensor) or got.shape != other.shape:
            return math.inf
        first, second = self._decided(got, values), self._decided(other, values)
        name, behind = self.op.base_name, values[self.op.source.node]
        if not ((first - first.round()).abs() < _SLACK).all():
            return math.inf
        first, second = first.round(), second.round()
        if name in _THRESHOLDS:
            margins = behind - map_arg(self.op.node.args[1], values.__getitem__)
        elif name in _INDICES | _VALUES_AND_INDICES:
            picked = [
                self._picked(each.long(), behind, is_whole=got.numel() == first.numel()) for each in (first, second)
            ]
            if picked[0] is None or picked[1] is None:
                return math.inf
            margins = picked[0] - picked[1]
            return relative_error(margins.nan_to_num(0), torch.zeros_like(margins), scale=scale)
        else:
            ends = [_ROUNDINGS.get(name, _ROUNDINGS["trunc"])(each) for each in (first, second)]
            margins = sum(behind.double().clamp(*each) * sign for each, sign in zip(ends, (1, -1)))
        margins = margins.where(first != second, 0)
        return relative_error(margins, torch.zeros_like(margins), scale=scale)

    def _decided(self, output: Tensor, values: Mapping[Node, Any]) -> Tensor:
        """The op's own result, with eager's wherever the output has none of it or agrees with eager."""
        value = output.double()
        for node, source in itertools.pairwise(self.chain):
            op, eager = Op(node), values[source].double().contiguous()
            agrees = value == values[node].double()
            if op.is_(_MOVES):
                places = op.aten(
                    torch.arange(eager.numel()).view(eager.shape), *map_arg(node.args[1:], values.__getitem__)
                )
                value = eager.flatten().index_put((places.flatten(),), value.flatten()).view(eager.shape)
            elif op.is_(aten.index):
                table = values[op["self"]].double()
                entries = table.argsort()[torch.searchsorted(table.sort().values, value).clamp(max=len(table) - 1)]
                value = eager.where(agrees, entries.double().where(table[entries] == value, math.nan))
            elif inverse := _INVERSES.get(op.base_name):
                other = next((each for each in op.args[:2] if each is not source), None)
                value = eager.where(agrees, inverse(value, map_arg(other, values.__getitem__)))
        return value

    def _picked(self, indices: Tensor, scores: Tensor, *, is_whole: bool) -> Tensor | None:
        """None for indices that are out of range, or that pick one value twice."""
        dim = self.op["dim"]
        if dim is None or not scores.dim():
            scores, indices, dim = scores.flatten(), indices.flatten(), 0
        elif indices.dim() < scores.dim():
            indices = indices.unsqueeze(dim % scores.dim())
        repeats = is_whole and (indices.sort(dim).values.diff(dim=dim) == 0).any()
        if repeats or (indices < 0).any() or (indices >= scores.shape[dim]).any():
            return None
        return scores.gather(dim, indices)


def _decides(node: Node) -> bool:
    op = Op(tuple_producer(node) or node)
    if not op.aten or not op.node.all_input_nodes or not is_float_tensor(op.source.node):
        return False
    if op.node is not node:
        return bool(node.args[1] == 1) and op.base_name in _VALUES_AND_INDICES
    is_rounding = (op.base_name in _ROUNDINGS and not op.get("decimals")) or (
        op.is_(Kind.CAST) and is_integer(op.dtype)
    )
    return is_rounding or op.base_name in _INDICES | _THRESHOLDS


def _undone(op: Op) -> Node | None:
    """The operand that can be worked out from the result."""
    if op.is_(Kind.COPY | Kind.CAST | _MOVES):
        return op.source.node
    if op.is_(aten.index) and len(op["indices"]) == op.source.rank == 1 and is_integer(dtype_of(op["indices"][0])):
        return op["indices"][0]
    is_plain = op.base_name in _INVERSES and op.get("alpha", 1) == 1 and not op.get("rounding_mode")
    return op.source.node if is_plain and same_shape(op.source.shape, op.shape) else None
