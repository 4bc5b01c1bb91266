"""Rewrites the ops on masks and integers that HTP refuses or gets wrong into those that it computes exactly.

On bool, HTP has and, or, xor and not. On int32 it has arithmetic, comparisons and most data movement. The rules run on
the edge graph, after every decomposition, and just before stock narrows int64 to int32.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from etnpu.backends.transforms.flatten_index import flatten_index
from etnpu.backends.transforms.folding.constant_analysis import is_static
from etnpu.backends.transforms.rewrite.emitter import arguments
from etnpu.backends.transforms.rewrite.rules import (
    DialectEmitter,
    Rule,
    apply_rules,
    base_name,
    dtype_of,
    is_dequantized,
    is_integer,
    is_tensor,
)

aten = torch.ops.aten

LARGEST_BITWISE = 1 << 16  # Elements up to which an integer is taken apart into its 32 bits.

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ON_BOOL = {
    **dict.fromkeys(("mul", "minimum", "logical_and"), aten.logical_and.default),
    **dict.fromkeys(("add", "maximum", "logical_or"), aten.bitwise_or.Tensor),
    "logical_xor": aten.bitwise_xor.Tensor,
    "logical_not": aten.logical_not.default,
    "bitwise_not": aten.logical_not.default,
}
# Ops that take int32 but not bool, and the places of their data.
_NEEDS_INT32 = {
    **dict.fromkeys(("slice_copy", "select_copy", "flip", "index", "index_select", "gather"), (0,)),
    **dict.fromkeys(("constant_pad_nd", "cumsum", "sum", "amax", "amin", "argmax", "argmin"), (0,)),
    **dict.fromkeys(("slice_scatter", *_COMPARISONS), (0, 1)),
    "where": (1, 2),
}


def lower_integer_forms(module: GraphModule) -> bool:
    """Each stage may emit what a later one rewrites."""
    return apply_rules(module, *_STAGES)


def _tensor_operand(node: Node, emit: DialectEmitter) -> Node | None:
    """Decompositions leave `op.Scalar`, for which there are no builders."""
    tensor, number = node.args[:2]
    if not is_tensor(tensor) or not isinstance(number, int | float) or is_dequantized(tensor):
        return None
    common = torch.result_type(tensor.meta["val"], number)
    op = getattr(aten, base_name(node)).Tensor
    return emit(op, emit.cast(tensor, common), emit.tensor(number, common))


def _same_types(node: Node, emit: DialectEmitter) -> Node | None:
    a, b = node.args[:2]
    if not is_tensor(a) or not is_tensor(b) or any(dtype_of(n).is_floating_point for n in (a, b)):
        return None
    common = torch.promote_types(dtype_of(a), dtype_of(b))
    if dtype_of(a) == dtype_of(b) or {dtype_of(a), dtype_of(b)} == {torch.int32, torch.int64}:
        return None
    node.args = (emit.cast(a, common), emit.cast(b, common))
    return node


def _logical(node: Node, emit: DialectEmitter) -> Node | None:
    operands: Any = node.args
    op = _ON_BOOL[base_name(node)]
    if dtype_of(node) != torch.bool or node.kwargs or not all(is_tensor(n) and not is_dequantized(n) for n in operands):
        return None
    if node.target._op is op and all(dtype_of(n) == torch.bool for n in operands):  # type: ignore[union-attr]
        return None
    return emit(op, *(_is_nonzero(emit, n) for n in operands))


def _through_int32(node: Node, emit: DialectEmitter) -> Node | None:
    places = _NEEDS_INT32[base_name(node)]
    args: list[Any] = list(node.args)
    if not all(is_tensor(args[at]) and dtype_of(args[at]) == torch.bool for at in places):
        return None
    for at in places:
        args[at] = emit.cast(args[at], torch.int32)
    result = emit(node.target, *args, **node.kwargs)
    return _is_nonzero(emit, result) if dtype_of(node) == torch.bool else emit.cast(result, dtype_of(node))


def _cast(node: Node, emit: DialectEmitter) -> Node | None:
    """HTP's cast rounds to nearest, and to bool it loses the negative numbers."""
    source: Any = node.args[0]
    if is_dequantized(source) or dtype_of(source) == torch.bool:
        return None
    if dtype_of(node) == torch.bool:
        return _is_nonzero(emit, source)
    if not (dtype_of(source).is_floating_point and is_integer(dtype_of(node))):
        return None
    if dtype_of(source) == torch.bfloat16 or base_name(source) in ("floor", "ceil", "round"):
        return None
    is_between_ends = source.op == "placeholder" and all(user.op == "output" for user in node.users)
    if is_between_ends and (dtype_of(source), dtype_of(node)) == (torch.float32, torch.int32):
        return None  # Only there HTP truncates, and it does so without a step through fp16.
    up, down = emit(aten.ceil.default, source), emit(aten.floor.default, source)
    node.update_arg(0, emit(aten.where.self, emit(aten.lt.Tensor, source, 0), up, down))
    return node


def _sum(node: Node, emit: DialectEmitter) -> Node | None:
    if dtype_of(node) != torch.int64 or not is_integer(dtype_of(node.all_input_nodes[0])):
        return None
    named = arguments(node)
    dims = named.get("dim") or list(range(named["self"].meta["val"].dim()))
    source = _wide(emit, named["self"])
    return emit.cast(
        emit(aten.sum.dim_IntList, source, dims, named.get("keepdim", False), dtype=torch.int32), torch.int64
    )


def _cast_positions(node: Node, emit: DialectEmitter) -> Node | None:
    """HTP returns them as int32. With no cast, stock lets them fill half of an int64 output."""
    positions = [item for item in node.users if item.args[1] == 1]
    for item in positions:
        narrow = emit.cast(item, torch.int32)
        wide = emit.cast(narrow, torch.int64)
        item.append(narrow)
        narrow.append(wide)
        item.replace_all_uses_with(wide)
        narrow.update_arg(0, item)
    return node if positions else None


def _pad(node: Node, emit: DialectEmitter) -> Node | None:
    named = arguments(node)
    result, amounts = named["self"], named["pad"]
    if not is_static(node.meta["val"]) or not is_static(result.meta["val"]) or min(amounts, default=-1) < 0:
        return None
    for dim, widths in zip(reversed(range(result.meta["val"].dim())), zip(amounts[::2], amounts[1::2])):
        shape = result.meta["val"].shape
        low, high = (
            [emit(aten.full.default, [*shape[:dim], n, *shape[dim + 1 :]], int(named["value"]), dtype=dtype_of(node))]
            if n
            else []
            for n in widths
        )
        result = emit(aten.cat.default, [*low, result, *high], dim) if low or high else result
    return result


def _bitwise(node: Node, emit: DialectEmitter) -> Node | None:
    """Multiplies bit by bit, which gives `a & b`. The other two follow from it and `a + b`."""
    value = node.meta["val"]
    if not is_static(value) or not 0 < value.numel() <= LARGEST_BITWISE or not all(map(is_tensor, node.args)):
        return None
    a, b = (_wide(emit, n) for n in arguments(node).values())
    both = emit(aten.mul.Tensor, _bits(emit, a, value.shape), _bits(emit, b, value.shape))
    # HTP sums in fp32, so each half is summed alone. The last bit is the sign.
    weights = torch.tensor([[1 << k for k in range(16)]] * 2, dtype=torch.int32).unsqueeze(0)
    weights[0, 1, 15] *= -1
    halves = emit(aten.sum.dim_IntList, emit(aten.mul.Tensor, both, emit.constant(weights)), [2], dtype=torch.int32)
    low, high = (emit(aten.select.int, halves, 1, half) for half in (0, 1))
    result = emit.reshape(emit(aten.add.Tensor, emit(aten.mul.Tensor, high, 1 << 16), low), list(value.shape))
    if base_name(node) != "bitwise_and":
        either = emit(aten.add.Tensor, emit(aten.sub.Tensor, a, result), b)
        result = either if base_name(node) == "bitwise_or" else emit(aten.sub.Tensor, either, result)
    return emit.cast(result, value.dtype)


def _bits(emit: DialectEmitter, number: Node, shape: torch.Size) -> Node:
    """The bits of each element, as a tensor of (elements, 2 halves, 16)."""
    if number.meta["val"].shape != shape:
        number = emit(aten.expand_copy.default, number, list(shape))
    low = emit.reshape(number, [shape.numel(), 1, 1])
    halves = emit(aten.cat.default, [low, emit(aten.floor_divide.default, low, 1 << 16)], 1)
    powers = emit.constant(torch.tensor([[[1 << k for k in range(16)]]], dtype=torch.int32))
    shifted = emit(aten.floor_divide.default, halves, powers)
    return emit(aten.sub.Tensor, shifted, emit(aten.mul.Tensor, emit(aten.floor_divide.default, shifted, 2), 2))


def _is_nonzero(emit: DialectEmitter, node: Node) -> Node:
    if dtype_of(node) == torch.bool:
        return node
    return emit(aten.ne.Tensor, _wide(emit, node) if is_integer(dtype_of(node)) else node, 0)


def _wide(emit: DialectEmitter, node: Node) -> Node:
    return node if dtype_of(node) == torch.int64 else emit.cast(node, torch.int32)


def _on_integers(rule: Rule) -> Rule:
    return lambda node, emit: rule(node, emit) if dtype_of(node) in (torch.int32, torch.int64) else None


_STAGES: tuple[dict[str, Rule], ...] = (
    {
        "index": flatten_index,
        **dict.fromkeys((*_COMPARISONS, "bitwise_and", "bitwise_or", "bitwise_xor"), _tensor_operand),
    },
    {**dict.fromkeys(_ON_BOOL, _logical), **dict.fromkeys(_COMPARISONS, _same_types)},
    dict.fromkeys(_NEEDS_INT32, _through_int32),
    {
        **dict.fromkeys(("_to_copy", "_to_dim_order_copy"), _cast),
        **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), _on_integers(_bitwise)),
        "bitwise_not": _on_integers(lambda node, emit: emit(aten.sub.Tensor, -1, node.args[0])),
        "neg": _on_integers(lambda node, emit: emit(aten.sub.Tensor, 0, node.args[0])),
        "sign": _on_integers(lambda node, emit: emit(aten.clamp.default, node.args[0], -1, 1)),
        "constant_pad_nd": _on_integers(_pad),
        "sum": _sum,
        **dict.fromkeys(("topk", "sort"), _cast_positions),
    },
)
