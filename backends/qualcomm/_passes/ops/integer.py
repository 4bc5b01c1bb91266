"""The ops on masks and integers that HTP refuses or gets wrong, as those that it computes exactly.

On bool, HTP has and, or, xor and not. On int32 it has arithmetic, comparisons and most data movement. Most of these
rules run on the edge graph, after every decomposition, and before stock narrows int64 to int32.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule
from etnpu.backends.qualcomm.builders.op_sequence import Binary, OpSequence
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.rewrite.rule import Need, Stage, cpu, static_shapes
from etnpu.backends.transforms.rewrite.samples import integers, masks, positions, sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.encoding import is_quantized
from etnpu.exir.graph.kinds import is_op
from etnpu.exir.graph.op import Op, dtype_of, is_integer, is_tensor, shape_of

aten = torch.ops.aten

LARGEST_BITWISE = 1 << 16  # Elements up to which an integer is taken apart into its 32 bits.

_WIDE = (torch.int32, torch.int64)
_COMPARISONS = aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge
_BITWISE = aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor
_ON_BOOL = {
    **dict.fromkeys((aten.mul, aten.minimum, aten.logical_and), aten.logical_and.default),
    **dict.fromkeys((aten.add, aten.maximum, aten.logical_or), aten.bitwise_or.Tensor),
    aten.logical_xor: aten.bitwise_xor.Tensor,
    aten.logical_not: aten.logical_not.default,
    aten.bitwise_not: aten.logical_not.default,
}
# Ops that take int32 but not bool, and the places of their data.
_NEEDS_INT32 = {
    **dict.fromkeys((aten.slice_copy, aten.select_copy, aten.flip, aten.index, aten.index_select, aten.gather), (0,)),
    **dict.fromkeys(
        (aten.constant_pad_nd, aten.cumsum, aten.sum, aten.amax, aten.amin, aten.argmax, aten.argmin), (0,)
    ),
    **dict.fromkeys((aten.slice_scatter, *_COMPARISONS), (0, 1)),
    aten.where: (1, 2),
}
_LARGE = integers(3, 4, low=-(10**6), high=10**6)
_DIVISORS = lambda: torch.randint(1, 9, (3, 4)) * torch.tensor([1, -1, 1, -1])  # noqa: E731
_edge_rule = functools.partial(rule, at=Stage.EDGE, on=Trait.QNN, why=MISSING_FORM.refusal)


def _is_wide(op: Op) -> bool:
    return op.dtype in _WIDE


def _wide(build: Builder, node: Node) -> Node:
    return node if dtype_of(node) == torch.int64 else build.cast(node, torch.int32)


def is_nonzero(build: Builder, node: Node) -> Node:
    if dtype_of(node) == torch.bool:
        return node
    return build(aten.ne.Tensor, _wide(build, node) if is_integer(dtype_of(node)) else node, 0)


@rule(
    *(aten.__lshift__, aten.__rshift__, aten.bitwise_left_shift, aten.bitwise_right_shift),
    when=_is_wide,
    needs=[Need("one known number from 0 to 30", lambda op: op.number("other") in range(31))],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda i: (i << 3, i >> 2), _LARGE, modes="fp16")],
)
def shift(op: Op, build: Builder) -> Node:
    """`*` and `//`."""
    is_left = op.is_(aten.__lshift__, aten.bitwise_left_shift)
    return build(
        aten.mul.Tensor if is_left else aten.floor_divide.default, op["self"], 1 << int(op.number("other") or 0)
    )


def _divides_integers(op: Op) -> bool:
    is_plain = op.is_(aten.floor_divide) and all(is_tensor(n) and dtype_of(n) == op.dtype for n in op.args)
    return is_integer(op.dtype) and not (is_plain and _is_wide(op))


@rule(
    *(aten.div, aten.floor_divide, aten.remainder, aten.fmod),
    when=_divides_integers,
    needs=[Need("no size as an operand", lambda op: all(map(is_tensor, op.node.all_input_nodes)))],
    at=Stage.ANNOTATION | Stage.EDGE,
    on=Trait.QNN,
    why=STOCK_BUG.wrong_values,
    samples=[sample(lambda i, j: (i % j, i.fmod(j), i.div(j, rounding_mode="trunc")), _LARGE, _DIVISORS, modes="fp16")],
)
def integer_division(op: Op, build: Builder) -> Node:
    """Stock divides in floating point, which is wrong above 2,048. All are written with `//`."""
    wide = op.dtype if op.dtype == torch.int64 else torch.int32
    a, b = (build.cast(build.tensor(operand, wide), wide) for operand in op.args[:2])
    result = build(aten.floor_divide.default, a, b)
    if op.is_(aten.fmod) or op.get("rounding_mode") == "trunc":
        # The floor is one too low where the quotient is negative and not whole.
        is_inexact = build(aten.ne.Tensor, build(aten.mul.Tensor, result, b), a)
        is_low = build(aten.logical_and.default, build(aten.lt.Tensor, result, 0), is_inexact)
        result = build(aten.where.self, is_low, build(aten.add.Tensor, result, 1), result)
    if op.is_(aten.remainder, aten.fmod):
        result = build(aten.sub.Tensor, a, build(aten.mul.Tensor, result, b))
    return build.cast(result, op.dtype)


@rule(
    aten.floor_divide.default,
    when=lambda op: op.dtype == torch.int32,
    at=Stage.BUILD,
    on=Trait.QNN,
    otherwise=cpu("HTP's integer division truncates"),
    why=QNN_2_51_FAULT.refusal,
    samples=[sample(lambda i, j: i // j, _LARGE, _DIVISORS, modes="fp16")],
)
def integer_floor(op: Op, qnn: OpSequence) -> Any:
    """HTP's integer division truncates, but its modulo is Python's, so `(a - a % b) / b` is the floor."""
    a, b = map(qnn.tensor, op.args)
    rest = qnn.binary(Binary.MOD, a, b, qnn.temporary(torch.int32))
    multiple = qnn.binary(Binary.SUBTRACT, a, rest, qnn.temporary(torch.int32))
    return qnn.binary(Binary.DIVIDE, multiple, b, qnn.result())


@rule(
    aten.mul.Tensor,
    when=lambda op: op.dtype == torch.int32,
    at=Stage.BUILD,
    on=Trait.QNN,
    why=QNN_2_51_FAULT.refusal,
    samples=[sample(lambda i, j: (i * j, i * 7), _LARGE, _DIVISORS, modes="fp16", intermittent=True)],
)
def integer_product(op: Op, qnn: OpSequence) -> Any:
    """HTP's check of its own Multiply refuses int32 in about half of all processes. QNN's generic binary op is used."""
    return qnn.binary(Binary.MULTIPLY, qnn.tensor(op["self"]), qnn.tensor(op["other"]), qnn.result())


@_edge_rule(
    *_COMPARISONS,
    *_BITWISE,
    when=lambda op: is_tensor(op["self"]) and isinstance(op["other"], int | float) and not op.source.is_quantized,
    samples=[sample(lambda i: i & 6, integers(8), modes="fp16")],
)
def number_operand(op: Op, build: Builder) -> Node:
    """There are no builders for the overloads that take a number. It becomes a tensor."""
    common = torch.result_type(op.source.value, op["other"])
    return build(op.aten.overloadpacket.Tensor, build.cast(op["self"], common), build.tensor(op["other"], common))


@_edge_rule(
    *(aten.add.Scalar, aten.sub.Scalar, aten.mul.Scalar, aten.div.Scalar, aten.pow.Tensor_Scalar),
    when=lambda op: (
        all(isinstance(n, int | float) for n in op.args[1:]) and not (op.is_quantized or op.source.is_quantized)
    ),
    needs=[Need("no `alpha`", lambda op: op.get("alpha", 1) == 1)],
    samples=[sample(lambda i, j: torch.isclose(i, j, 0.3, 1.0), integers(8), integers(8), modes="fp16")],
)
def number_in_arithmetic(op: Op, build: Builder) -> Node:
    """The arithmetic that decompositions leave has no builder for a number, which becomes a tensor."""
    overload = aten.pow.Tensor_Tensor if op.is_(aten.pow) else op.aten.overloadpacket.Tensor
    return build(overload, build.cast(op["self"], op.dtype), build.tensor(op.args[1], op.dtype))


def _needs_boolean_op(op: Op) -> bool:
    operands = op.node.args
    if (
        op.dtype != torch.bool
        or not op.get("alpha", True)
        or not all(is_tensor(n) and not is_quantized(n) for n in operands)
    ):
        return False
    return op.aten is not _ON_BOOL[op.aten.overloadpacket] or any(dtype_of(n) != torch.bool for n in operands)  # type: ignore[arg-type]


@_edge_rule(
    *_ON_BOOL,
    when=_needs_boolean_op,
    samples=[
        sample(lambda a, b, i: (a * b, a + b, ~a, a.logical_xor(i)), masks(8), masks(8), integers(8), modes="fp16")
    ],
)
def boolean_op(op: Op, build: Builder) -> Node:
    """Arithmetic on masks, and logic on other types, become HTP's four boolean ops."""
    return build(_ON_BOOL[op.aten.overloadpacket], *(is_nonzero(build, node) for node in op.args if is_tensor(node)))


def _compares_two_types(op: Op) -> bool:
    dtypes = {dtype_of(node) for node in op.args if is_tensor(node)}
    return len(dtypes) > 1 and dtypes != set(_WIDE) and not any(dtype.is_floating_point for dtype in dtypes)


@_edge_rule(
    *_COMPARISONS,
    when=_compares_two_types,
    samples=[
        sample(lambda i, j: i < j, integers(8, low=0, dtype=torch.uint8), integers(8, dtype=torch.int32), modes="fp16")
    ],
)
def comparison_of_two_types(op: Op, build: Builder) -> Node:
    """Integers of two widths are cast to the wider."""
    common = torch.promote_types(*map(dtype_of, op.args))
    return build.update(self=build.cast(op["self"], common), other=build.cast(op["other"], common))


def _mask_operands(op: Op) -> dict[str, Node]:
    names = list(op.arguments)
    operands = {names[at]: op.args[at] for at in _NEEDS_INT32[op.aten.overloadpacket] if at < len(names)}
    return operands if all(is_tensor(n) and dtype_of(n) == torch.bool for n in operands.values()) else {}


@_edge_rule(
    *_NEEDS_INT32,
    when=_mask_operands,
    samples=[sample(lambda a, b: (a[1:], a.flip(1), a == b, a.where(b, ~a)), masks(3, 4), masks(3, 4), modes="fp16")],
)
def mask_as_integers(op: Op, build: Builder) -> Node:
    """These take no masks, so they run on int32."""
    result = build.again(**{name: build.cast(mask, torch.int32) for name, mask in _mask_operands(op).items()})
    return is_nonzero(build, result) if op.dtype == torch.bool else build.cast(result, op.dtype)


@_edge_rule(
    aten.cat,
    when=lambda op: (
        op.dtype == torch.bool and any(Op(n, op.stored).is_weight or is_op(n, aten.full) for n in op["tensors"])
    ),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda i, x: ((m := torch.cat([i > 0, torch.ones(2, dtype=torch.bool)])), x * m),
            integers(1),
            (3,),
            modes="fp16",
            intermittent=True,
        )
    ],
)
def join_with_a_stored_mask(op: Op, build: Builder) -> Node:
    """HTP makes it a pad, and loses the value. It runs on int32."""
    return is_nonzero(build, build.again(tensors=[build.cast(part, torch.int32) for part in op["tensors"]]))


@_edge_rule(
    aten.index_put.default,
    when=lambda op: op["accumulate"] and op.dtype == torch.bool,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda a, i, b: a.index_put((i,), b, True) + 1,
            masks(3, 8),
            positions(4, below=3),
            masks(4, 8),
            modes="fp16",
        )
    ],
)
def sum_into_a_mask(op: Op, build: Builder) -> Node:
    """HTP adds up a mask's bytes, which leaves a 2 in it. The sum runs on int32, and is compared with zero."""
    return is_nonzero(build, build.again(**{name: build.cast(op[name], torch.int32) for name in ("self", "values")}))


@_edge_rule(
    *_BITWISE,
    when=lambda op: _is_wide(op) and all(map(is_tensor, op.args)),
    needs=[
        static_shapes,
        Need(f"at most {LARGEST_BITWISE:,} elements", lambda op: op.value.numel() <= LARGEST_BITWISE),
    ],
    samples=[sample(lambda i, j: (i & j, i | j, i ^ j), _LARGE, _LARGE, modes="fp16")],
)
def bitwise(op: Op, build: Builder) -> Node:
    """The product of each pair of the 32 bits gives `a & b`. The other two follow from it and `a + b`."""
    a, b = (_wide(build, node) for node in op.args)
    both = build(aten.mul.Tensor, _bits(build, a, op.shape), _bits(build, b, op.shape))
    # HTP sums in fp32, so each half is summed alone. The last bit is the sign.
    weights = torch.tensor([[1 << k for k in range(16)]] * 2, dtype=torch.int32).unsqueeze(0)
    weights[0, 1, 15] *= -1
    halves = build(aten.sum.dim_IntList, build(aten.mul.Tensor, both, build.constant(weights)), [2], dtype=torch.int32)
    low, high = (build(aten.select.int, halves, 1, half) for half in (0, 1))
    result = build.reshape(build(aten.add.Tensor, build(aten.mul.Tensor, high, 1 << 16), low), op.shape)
    if not op.is_(aten.bitwise_and):
        either = build(aten.add.Tensor, build(aten.sub.Tensor, a, result), b)
        result = either if op.is_(aten.bitwise_or) else build(aten.sub.Tensor, either, result)
    return build.cast(result, op.dtype)


def _bits(build: Builder, number: Node, shape: list[int]) -> Node:
    """The bits of each element, as a tensor of (elements, 2 halves, 16)."""
    if shape_of(number) != shape:
        number = build(aten.expand.default, number, shape)
    low = build.reshape(number, [math.prod(shape), 1, 1])
    halves = build(aten.cat.default, [low, build(aten.floor_divide.default, low, 1 << 16)], 1)
    powers = build.constant(torch.tensor([[[1 << k for k in range(16)]]], dtype=dtype_of(number)))
    shifted = build(aten.floor_divide.default, halves, powers)
    return build(aten.sub.Tensor, shifted, build(aten.mul.Tensor, build(aten.floor_divide.default, shifted, 2), 2))


@_edge_rule(aten.neg, aten.bitwise_not, when=_is_wide, samples=[sample(lambda i: (-i, ~i), _LARGE, modes="fp16")])
def integer_negation(op: Op, build: Builder) -> Node:
    """A difference from 0 or -1."""
    return build(aten.sub.Tensor, 0 if op.is_(aten.neg) else -1, op["self"])


@_edge_rule(aten.sign, when=_is_wide, samples=[sample(torch.sign, integers(16), modes="fp16")])
def integer_sign(op: Op, build: Builder) -> Node:
    """A clamp."""
    return build(aten.clamp.default, op["self"], -1, 1)


@_edge_rule(
    aten.constant_pad_nd,
    when=_is_wide,
    needs=[static_shapes, Need("no negative amount", lambda op: min(op["pad"], default=-1) >= 0)],
    samples=[sample(lambda i: F.pad(i, (1, 2, 0, 1), value=7), _LARGE, modes="fp16")],
)
def integer_pad(op: Op, build: Builder) -> Node:
    """A concatenation for each dim."""
    result, amounts = op["self"], op["pad"]
    for dim, widths in zip(reversed(range(op.rank)), zip(amounts[::2], amounts[1::2])):
        shape = shape_of(result)
        low, high = (
            [build(aten.full.default, [*shape[:dim], n, *shape[dim + 1 :]], int(op["value"]), dtype=op.dtype)]
            if n
            else []
            for n in widths
        )
        result = build(aten.cat.default, [*low, result, *high], dim) if low or high else result
    return result


@_edge_rule(
    aten.sum,
    when=lambda op: op.dtype == torch.int64 and is_integer(op.source.dtype),
    samples=[sample(lambda i: i.sum(1), _LARGE, modes="fp16")],
)
def integer_sum(op: Op, build: Builder) -> Node:
    """It runs in int32. HTP adds up in fp32, so it is exact up to 2²⁴."""
    dims, source = op.get("dim") or list(range(op.source.rank)), _wide(build, op["self"])
    return build.cast(build(aten.sum.dim_IntList, source, dims, op.get("keepdim", False), dtype=torch.int32), op.dtype)
