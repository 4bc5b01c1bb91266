"""The lowest and highest value that each tensor can take on ordinary inputs, as far as the graph proves it.

An integer input is an id, a position or a count, of up to `ORDINARY`. One that indexes a table stays within that
table, and a mask is 0 or 1. Nothing is assumed of a float input.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.fx import GraphModule, Node

from etnpu.backends.transforms.ranges.masks import Role, mask_inputs
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op, dtype_of, is_float_tensor, is_integer, is_tensor
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten

ORDINARY = 2**20


class Range(NamedTuple):
    low: float
    high: float

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


UNKNOWN = Range(-math.inf, math.inf)


def hull(*ranges: Range) -> Range:
    return Range(min(each.low for each in ranges), max(each.high for each in ranges))


def _corners(function: Callable[[float, float], float], a: Range, b: Range) -> Range:
    values = [function(x, y) for x, y in itertools.product(a, b)]
    return UNKNOWN if any(map(math.isnan, values)) else Range(min(values), max(values))


def _product(a: Range, b: Range) -> Range:
    return _corners(lambda x, y: x * y if x and y else 0, a, b)


def _quotient(a: Range, b: Range) -> Range:
    return UNKNOWN if b.low <= 0 <= b.high else _corners(operator.truediv, a, b)


def _whole_quotient(a: Range, b: Range) -> Range:
    low, high = Range(-a.peak, a.peak) if b.low <= 0 <= b.high else _quotient(a, b)
    return Range(low - 1 if low < 0 else 0, high if high > 0 else 0)


def _power(a: Range, b: Range) -> Range:
    peak = 2.0 ** min(math.log2(max(a.peak, 1)) * max(b.high, 0), 1000) if b.high < math.inf else math.inf
    return Range(0 if a.low >= 0 else -peak, peak)


def _bits(a: Range, b: Range) -> Range:
    return Range(0 if min(a.low, b.low) >= 0 else -2 * max(a.peak, b.peak) - 1, 2 * max(a.peak, b.peak))


def _common_bits(a: Range, b: Range) -> Range:
    tops = [each.high for each in (a, b) if each.low >= 0]
    return Range(0, min(tops)) if tops else _bits(a, b)


_BINARY: dict[str, Callable[[Range, Range], Range]] = {
    "add": lambda a, b: _corners(operator.add, a, b),
    "sub": lambda a, b: _corners(operator.sub, a, b),
    "rsub": lambda a, b: _corners(operator.sub, b, a),
    "mul": _product,
    "div": _quotient,
    "floor_divide": _whole_quotient,
    "remainder": lambda _, b: hull(b, Range(0, 0)),
    "fmod": lambda a, b: Range(0 if a.low >= 0 else -b.peak, b.peak),
    "pow": _power,
    **dict.fromkeys(("minimum", "clamp_max"), lambda a, b: _corners(min, a, b)),
    **dict.fromkeys(("maximum", "clamp_min"), lambda a, b: _corners(max, a, b)),
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), lambda a, b: _product(a, _power(Range(2, 2), b))),
    **dict.fromkeys(
        ("__rshift__", "bitwise_right_shift"),
        lambda a, b: _whole_quotient(a, Range(2.0 ** min(max(b.low, 0), 64), 2.0**64)),
    ),
    **dict.fromkeys(("__and__", "bitwise_and"), _common_bits),
    **dict.fromkeys(("__or__", "__xor__", "bitwise_or", "bitwise_xor"), _bits),
}
_UNARY: dict[str, Callable[[Range], Range]] = {
    "neg": lambda a: Range(-a.high, -a.low),
    "abs": lambda a: Range(0, a.peak),
    "square": lambda a: Range(0, a.peak * a.peak),
    **dict.fromkeys(("sin", "cos"), lambda _: Range(-1, 1)),
    **dict.fromkeys(("amax", "amin", "roll", "getitem"), lambda a: a),
}
_PICKS = Kind.MOVE | Kind.COPY | Kind.SPLIT | Kind.LOOKUP


class Bounds:
    """`bounds[node]` is its `Range`. Tensors that are written to in place are taken as they are first made."""

    def __init__(self, module: GraphModule, stored: Stored) -> None:
        self._stored, self._masks = stored, mask_inputs(module, stored)
        self._known: dict[Node, Range] = {}

    def __getitem__(self, value: Any) -> Range:
        if not isinstance(value, Node):
            return Range(value, value) if isinstance(value, int | float) else UNKNOWN
        pending = [value]
        while pending:  # A graph is deeper than Python's stack.
            if missing := [each for each in self._operands(pending[-1]) if each not in self._known]:
                pending += missing
            elif (node := pending.pop()) not in self._known:
                self._known[node] = self._within_type(node, self._of(Op(node, self._stored)))
        return self._known[value]

    def _operands(self, node: Node) -> list[Node]:
        op = Op(node)
        if op.is_(_PICKS | Kind.CAST):
            return node.all_input_nodes[:1]
        is_followed = op.base_name in (*_BINARY, *_UNARY, *_OTHERS) or op.is_(Kind.JOIN | Kind.MATMUL)
        return node.all_input_nodes if is_followed else []

    def _within_type(self, node: Node, found: Range) -> Range:
        """An integer that is not known otherwise, such as the index of a maximum, is an ordinary one."""
        dtype = dtype_of(node) if is_tensor(node) else None
        if dtype is None or not (dtype == torch.bool or is_integer(dtype)):
            return found
        whole = Range(0, 1) if dtype == torch.bool else Range(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        found = Range(0, ORDINARY) if found == UNKNOWN else found
        return found if whole.low <= found.low and found.high <= whole.high else whole

    def _of(self, op: Op) -> Range:
        name, node = op.base_name, op.node
        if op.is_weight:
            return Range(*map(float, op.constant.detach().double().aminmax())) if _has_numbers(op.constant) else UNKNOWN
        if node.op != "call_function":
            return self._of_input(node)
        if op.is_(Kind.CAST):
            source = self[op.source.node]
            return hull(source, Range(0, 0)) if is_integer(op.dtype) and is_float_tensor(op.source.node) else source
        if op.is_(_PICKS) or name in _UNARY:
            return _UNARY.get(name, lambda a: a)(self[op.source.node])
        if op.is_(Kind.JOIN):
            return hull(*map(self.__getitem__, node.all_input_nodes))
        if name in _BINARY and op.aten:
            combine = _whole_quotient if op.get("rounding_mode") else _BINARY[name]
            first, second = map(self.__getitem__, op.args[:2])
            alpha = self[op.get("alpha", 1)]
            return (
                combine(_product(first, alpha), second) if name == "rsub" else combine(first, _product(second, alpha))
            )
        if op.is_(Kind.MATMUL):
            return _summed(_product(*map(self.__getitem__, op.args[:2])), op.source.shape[-1])
        return _OTHERS[name](self, op) if name in _OTHERS else UNKNOWN

    def _of_input(self, node: Node) -> Range:
        if not (is_tensor(node) and is_integer(dtype_of(node))):
            return UNKNOWN
        if self._masks.get(node) is Role.FLAGS or "mask" in node.name.lower():
            return Range(0, 1)
        rows = [each for each in _indexed_sizes(node) if isinstance(each, int)]
        return Range(0, min(rows, default=ORDINARY + 1) - 1)


def _has_numbers(tensor: Any) -> TypeGuard[torch.Tensor]:
    return tensor is not None and tensor.numel() > 0 and not tensor.is_complex() and tensor.layout == torch.strided


def _summed(each: Range, count: Any) -> Range:
    """A sum of ordinary counts, such as lengths, is an ordinary count."""
    total = _product(hull(each, Range(0, 0)), Range(0, count if isinstance(count, int) else ORDINARY))
    return Range(max(total.low, -ORDINARY), min(total.high, ORDINARY)) if each.peak == ORDINARY else total


def _sum(bounds: Bounds, op: Op) -> Range:
    return _summed(bounds[op.source.node], math.prod(op.source.shape[dim] for dim in op.dims) if op.source.rank else 1)


def _clamp(bounds: Bounds, op: Op) -> Range:
    found = bounds[op["self"]]
    for name, pick in (("min", max), ("max", min)):
        found = found if op[name] is None else _corners(pick, found, bounds[op[name]])
    return found


_OTHERS: dict[str, Callable[[Bounds, Op], Range]] = {
    "sum": _sum,
    "cumsum": _sum,
    "clamp": _clamp,
    "where": lambda bounds, op: hull(*map(bounds.__getitem__, op.args[1:])) if op.args[1:] else UNKNOWN,
    "masked_fill": lambda bounds, op: hull(bounds[op["self"]], bounds[op["value"]]),
    "arange": lambda bounds, op: hull(bounds[op.get("start", 0)], bounds[op["end"]]),
    **dict.fromkeys(("argmax", "argmin"), lambda bounds, op: hull(Range(0, 0), bounds[op.source.value.numel()])),
    **dict.fromkeys(("full", "full_like", "new_full"), lambda bounds, op: bounds[op["fill_value"]]),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), lambda *_: Range(0, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: Range(1, 1)),
}


def _indexed_sizes(node: Node) -> Iterator[Any]:
    """The sizes of the dims that all of `node` indexes."""
    for op in map(Op, node.users):
        if op.is_(Kind.RESHAPE | Kind.COPY | Kind.EXPAND) or (op.is_(Kind.CAST) and is_integer(op.dtype)):
            yield from _indexed_sizes(op.node) if op.source.node is node else ()
        elif op.base_name == "embedding" and op["indices"] is node:
            yield op.source.shape[0]
        elif op.base_name in ("index_select", "index_copy", "gather") and op["index"] is node and op.source.rank:
            yield op.source.shape[op["dim"]]
