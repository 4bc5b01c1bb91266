"""Makes PyTorch's implicit type promotion explicit.

Stock gives a number the type of the tensor beside it, so `mask * 5` multiplies by True and `i < 0.5` compares with 0.
And the quantizer skips an operand that is not float, which leaves `x * mask` half quantized and on the CPU.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.rewrite.rule import Need, cpu
from etnpu.backends.transforms.rewrite.samples import distinct, integers, masks, sample
from etnpu.backends.transforms.rewrite.types import COMPARISONS, narrower_operands, promote
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, dtype_of, is_integer, is_tensor

aten = torch.ops.aten

LARGEST_EXPONENT = 8
# How to round a bound so that an integer compares with it in the same way.
_ROUNDINGS = {"lt": math.ceil, "ge": math.ceil, "le": math.floor, "gt": math.floor}


def _exponent(op: Op) -> Any:
    return op.get("exponent", 2)


@rule(
    aten.pow,
    aten.square,
    when=lambda op: is_integer(op.dtype),
    needs=[
        Need(
            f"a whole exponent from 2 to {LARGEST_EXPONENT}",
            lambda op: isinstance(_exponent(op), int) and 2 <= _exponent(op) <= LARGEST_EXPONENT,
        )
    ],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda i: (i**3, i.square()), integers(2, 4, dtype=torch.int32), modes="fp16")],
)
def integer_power(op: Op, build: Builder) -> Node:
    """HTP has no integer power. It becomes products."""
    result = base = build.cast(op["self"], op.dtype)
    for _ in range(_exponent(op) - 1):
        result = build(aten.mul.Tensor, result, base)
    return result


def _whole_bound(op: Op) -> int | None:
    """The integer with which an integer tensor compares as it does with the op's float."""
    tensor, other = op.args[:2]
    if not (is_tensor(tensor) and isinstance(other, float) and is_integer(dtype_of(tensor))):
        return None
    rounded = math.trunc if other.is_integer() else _ROUNDINGS.get(op.name)
    limits = torch.iinfo(torch.int32 if dtype_of(tensor) == torch.int64 else dtype_of(tensor))
    return rounded(other) if rounded and limits.min <= other <= limits.max else None


@rule(
    *COMPARISONS,
    when=lambda op: _whole_bound(op) is not None,
    on=Trait.QNN,
    why=STOCK_BUG.wrong_values,
    samples=[sample(lambda i: (i < 1.5, i >= -2.5, i + 5000 > 5000.5), lambda: torch.arange(-4, 4), modes="fp16")],
)
def integer_against_fraction(op: Op, build: Builder) -> Node:
    """Stock truncates the number in `i < 1.5`. It is rounded the right way, which is exact where fp16 is not."""
    return build.update(other=_whole_bound(op))


@rule(
    *(aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.maximum, aten.minimum, aten.pow, aten.square, aten.where),
    *COMPARISONS,
    when=lambda op: not op.is_(aten.where.default) and narrower_operands(op),
    on=Trait.QNN,
    why=STOCK_BUG.refusal,
    samples=[
        sample(lambda m, i, x: (m * 5, i * 0.5, x * m, x.where(m, i), i < x), masks(8), integers(8), distinct(8)),
    ],
)
def mixed_kinds(op: Op, build: Builder) -> Node:
    """Masks, integers and floats in one op, as in `mask * 5` or `x * mask`, get explicit casts."""
    return promote(op, build)


@rule(
    *(aten.sin, aten.cos, aten.tan, aten.asin, aten.acos, aten.atan, aten.atan2, aten.sinc, aten.deg2rad, aten.rad2deg),
    *(aten.sinh, aten.cosh, aten.tanh, aten.asinh, aten.acosh, aten.atanh, aten.sigmoid, aten.logit, aten.erf),
    *(aten.erfc, aten.exp, aten.exp2, aten.expm1, aten.log, aten.log2, aten.log10, aten.log1p, aten.xlogy, aten.sqrt),
    *(aten.rsqrt, aten.reciprocal, aten.true_divide, aten.copysign, aten.ldexp, aten.logsumexp, aten.mean),
    *(aten.softmax, aten.log_softmax, aten.sum, aten.cumsum),
    when=lambda op: op.dtype in (torch.float32, torch.float16) and narrower_operands(op),
    on=Trait.QNN,
    why=MISSING_FORM.refusal,
    samples=[
        sample(
            lambda m, i: (m.exp(), i.sin(), i.atan2(m), i.softmax(0, torch.float32)), masks(8), integers(8), error=1e-4
        )
    ],
)
def function_of_integers(op: Op, build: Builder) -> Node:
    """Masks and integers that a function takes as floats, as in `i.sin()`, are cast."""
    return promote(op, build)


def _float_operands(op: Op) -> list[str]:
    return [name for name, each in op.arguments.items() if is_tensor(each) and dtype_of(each).is_floating_point]


@rule(
    *(aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not),
    when=_float_operands,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x, y: (x.relu().logical_and(y), y.relu().logical_not()), distinct(8), distinct(8))],
)
def logic_of_floats(op: Op, build: Builder) -> Node:
    """They are compared with zero, which is quantized along with them."""
    return build.update(**{name: build(aten.ne.Tensor, op[name], 0) for name in _float_operands(op)})


@rule(
    aten.to,
    aten._to_copy,
    aten.type_as,
    when=lambda op: op.dtype == torch.bool and op.source.is_float,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: x.relu().bool(), distinct(8))],
)
def float_to_mask(op: Op, build: Builder) -> Node:
    """HTP casts a float to bool by rounding it. It is compared with zero, which is quantized along with it."""
    return build(aten.ne.Tensor, op["self"], 0)


@rule(
    *(aten.cat, aten.concat, aten.concatenate, aten.stack, aten.hstack, aten.vstack),
    when=lambda op: any(dtype_of(part) != op.dtype for part in op["tensors"]),
    otherwise=cpu("QNN joins tensors of one type only"),
    on=Trait.QNN,
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x, i: (torch.stack([x, i]), torch.cat([i, x, i > 0])), (4,), integers(4, dtype=torch.int32))
    ],
)
def join_of_mixed_types(op: Op, build: Builder) -> Node:
    """The parts of a `cat` or a `stack` are cast to its type."""
    return build.update(tensors=[build.cast(part, op.dtype) for part in op["tensors"]])


def _wrapped_number(op: Op) -> int | None:
    """What the op's number becomes in the type of its tensor, if that is another number."""
    tensor, number = op.args[:2]
    if not (is_tensor(tensor) and type(number) is int and is_integer(dtype_of(tensor))) or op.dtype.is_floating_point:
        return None
    wrapped = int(torch.tensor(number).to(dtype_of(tensor)))
    return None if wrapped == number else wrapped


@rule(
    *(aten.add, aten.sub, aten.rsub, aten.mul, aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor),
    *(aten.__and__, aten.__or__, aten.__xor__, *COMPARISONS),
    when=lambda op: _wrapped_number(op) is not None,
    on=Trait.QNN,
    why=STOCK_BUG.exception,
    samples=[sample(lambda i: (i & 255, i + 200), integers(8, dtype=torch.int8), modes="fp16", whole=False)],
)
def number_beyond_the_type(op: Op, build: Builder) -> Node:
    """Stock aborts on `int8 & 255`. The number wraps around, as it does in PyTorch."""
    return build.update(other=_wrapped_number(op))


@rule(
    aten.fill.Scalar,
    when=lambda op: op.dtype.is_floating_point and isinstance(op["value"], int),
    on=Trait.QNN,
    why=STOCK_BUG.exception,
    samples=[sample(lambda x: (torch.fill(x, True), x.tanh()), (8,), modes="8a8w", whole=False)],
)
def fill_with_another_kind(op: Op, build: Builder) -> Node:
    """Stock gives a filled tensor the type of the number, and then cannot quantize it. The number becomes a float."""
    return build.update(value=float(op["value"]))
