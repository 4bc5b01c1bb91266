"""Ops that HTP has for floats alone, written with its int32 arithmetic, and the integers that it lacks."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule
from etnpu.backends.transforms.rewrite.rule import Stage, cpu, static_shapes
from etnpu.backends.transforms.rewrite.samples import distinct, integers, masks, positions, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.types import ATEN_CASTS, COMPARISONS
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import CASTS, Op, dtype_of, is_integer, is_tensor

aten = torch.ops.aten

_EXPONENT_BITS = 5  # Any larger power of a base beyond ±1 overflows int32.
_BYTES = integers(16, low=0, high=256, dtype=torch.uint8)
_SHIFTS = aten.__lshift__, aten.bitwise_left_shift, aten.__rshift__, aten.bitwise_right_shift
_integer_rule = functools.partial(
    rule, when=lambda op: op.dtype in (torch.int32, torch.int64), needs=[static_shapes], why=MISSING_FORM.refusal
)


@_integer_rule(
    *(aten.round.default, aten.floor, aten.ceil, aten.trunc, aten.relu),
    samples=[sample(lambda i: (i.round() + i.floor() + i.trunc(), i.relu()), integers(8), modes="fp16")],
)
@formula
def whole_already(x: Tensor, op: Op) -> Tensor:
    """Rounding leaves an integer as it is, and its `relu` is a clamp."""
    return x.clamp(min=0) if op.is_(aten.relu) else x


@rule(
    aten.argmin,
    when=lambda op: is_integer(op.source.dtype),
    at=Stage.EDGE,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda i: (i.argmin(1), *i.min(0)), integers(3, 8), modes="fp16")],
)
def integer_argmin(op: Op, build: Builder) -> Node:
    """HTP has only `argmax`, which it takes of `-1 - x`."""
    return build(aten.argmax.default, build(aten.sub.Tensor, -1, op["self"]), *op.node.args[1:], **op.node.kwargs)


@_integer_rule(
    *(aten.mm, aten.bmm, aten.matmul, aten.linear),
    samples=[sample(lambda i, j: (i @ j, i[0] @ j[:, 0], j @ j[0]), integers(2, 3, 4), integers(4, 5), modes="fp16")],
)
def integer_matrix_product(op: Op, build: Builder) -> Any:
    """Products that broadcast, and a sum, which is exact up to 2²⁴."""
    return (_linear if op.is_(aten.linear) else _matrix_product)(op, build)


def _contracted(a: Tensor, b: Tensor) -> Tensor:
    a, b = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, *x.shape[-2:]).reshape(-1, *x.shape[-2:]) for x in (a, b))
    return (a[:, :, :, None] * b[:, None]).sum(2)


@formula
def _matrix_product(a: Tensor, mat2: Any = None, other: Any = None) -> Tensor:
    return _contracted(a, other if mat2 is None else mat2)


@formula
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, op: Op) -> Tensor:
    product = _contracted(x, weight.transpose(0, -1)).reshape(op.shape)
    return product if bias is None else product + bias


@_integer_rule(
    aten.addmm,
    aten.baddbmm,
    samples=[sample(lambda i, j: i.addmm(j, j, beta=2, alpha=3), integers(3), integers(3, 3), modes="fp16")],
)
@formula
def integer_added_product(x: Tensor, beta: float, alpha: float, **others: Any) -> Tensor:
    """An `addmm` or its like on integers, with whole factors, becomes products and sums."""
    a, b = (others[name] for name in others if name != "op")
    return (a @ b) * int(alpha) + x * int(beta)


@_integer_rule(
    *_SHIFTS,
    when=lambda op: op.dtype in (torch.int32, torch.int64) and is_tensor(op["other"]) and is_tensor(op["self"]),
    samples=[
        sample(lambda i, j: (i << j.clamp(0, 9), i * 999 >> j), integers(3, 4), positions(4, below=12), modes="fp16")
    ],
)
@formula
def shift_by_tensor(x: Tensor, other: Tensor, op: Op) -> Tensor:
    """`*` and `//` by a power of two that is looked up."""
    is_inside = (other >= 0) & (other < 31)
    powers = (2 ** torch.arange(31)).to(op.dtype).index_select(0, other.clamp(0, 30).reshape(-1)).reshape(other.shape)
    if op.is_(*_SHIFTS[:2]):
        return x * torch.where(is_inside, powers, 0)
    return torch.where(is_inside, x // powers, -(x < 0).to(op.dtype))


@_integer_rule(
    aten.pow.Tensor_Tensor,
    samples=[sample(torch.pow, integers(3, 8, low=-3, high=4), integers(8, low=-2), modes="fp16")],
)
@formula
def power_by_tensor(x: Tensor, exponent: Tensor, op: Op) -> Tensor:
    """Squares, multiplied by the exponent's bits. A negative power is zero, unless the base is ±1."""
    x, exponent = x.to(op.dtype), exponent.to(op.dtype)
    size = exponent.abs()
    size = torch.where(size < 2**_EXPONENT_BITS, size, size % 2 + 2)  # Only its parity can still matter.
    square, result = x, torch.where(size % 2 > 0, x, 1)
    for bit in range(1, _EXPONENT_BITS):
        square = square * square
        result = result * torch.where(size // 2**bit % 2 > 0, square, 1)
    return torch.where((exponent < 0) & (x.abs() != 1), 0, result)


def _byte_operands(op: Op) -> dict[str, Node]:
    return {name: each for name, each in op.arguments.items() if is_tensor(each) and dtype_of(each) == torch.uint8}


@rule(
    *(aten.add, aten.sub, aten.mul, aten.neg, aten.abs, aten.maximum, aten.minimum, aten.clamp, aten.where),
    *(aten.amax, aten.amin, aten.argmax, aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.bitwise_not),
    *COMPARISONS,
    when=lambda op: _byte_operands(op) and not any(tensor.is_floating_point() for tensor in op.tensors),
    at=Stage.EDGE,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda i, j: (i * j, i - 100, i < j), _BYTES, _BYTES, modes="fp16")],
)
def bytes_as_int32(op: Op, build: Builder) -> Node:
    """Arithmetic on uint8 runs on int32, and the result wraps around."""
    wide = build.again(**{name: build.cast(node, torch.int32) for name, node in _byte_operands(op).items()})
    return build.cast(wide, op.dtype)


@rule(
    *CASTS,
    when=lambda op: op.dtype == torch.uint8 and op.source.dtype in (torch.int32, torch.int64),
    at=Stage.EDGE,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda i, m: (i * 99 + m).byte(), integers(16), masks(16), modes="fp16")],
)
def wrapping_cast(op: Op, build: Builder) -> Node:
    """HTP's cast to uint8 saturates where PyTorch's wraps around. The remainder is taken first."""
    return build.update(self=build(aten.remainder.Tensor, op["self"], 256))


@rule(
    *CASTS,
    when=lambda op: op.source.dtype == torch.uint8 and op.dtype.is_floating_point and not op.source.is_quantized,
    at=Stage.EDGE,
    otherwise=cpu("HTP's cast of uint8 to a float is wrong"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda image: image.float() / 255, _BYTES, modes="fp16 8a8w")],
)
def bytes_to_floats(op: Op, build: Builder) -> Node:
    """HTP's cast of uint8 to a float gives 0 or 1. It goes through int32, and an op that keeps the casts apart."""
    return build.update(self=build(aten.abs.default, build.cast(op["self"], torch.int32)))


@rule(
    *ATEN_CASTS,
    when=lambda op: op.dtype == torch.uint8 and op.source.is_float,
    needs=[static_shapes],
    why=MISSING_FORM.wrong_values,
    samples=[sample(lambda x: (x * 3).byte(), distinct(16))],
)
def floats_to_bytes(op: Op, build: Builder) -> Node:
    """They go through int32, so that a negative one wraps around as in eager."""
    return build.cast(build.cast(op["self"], torch.int32), torch.uint8)


@rule(
    aten.sign,
    aten.sgn,
    when=lambda op: op.dtype == torch.bool,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda m: ~m.sign(), masks(8), modes="fp16")],
)
def sign_of_mask(op: Op, build: Builder) -> Node:
    """It is a copy."""
    return build(aten.clone.default, op["self"])
