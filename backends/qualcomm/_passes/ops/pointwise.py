"""Elementwise arithmetic that QNN has no builder for, cannot quantize, or computes wrongly."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.builders import qnn_constants as qnn_ops
from torch import Tensor
from torch.fx import Node

from etnpu._compat.private.qualcomm import stock
from etnpu.backends.qualcomm._passes.ops.broadcasts import with_first_expanded
from etnpu.backends.qualcomm._passes.ops.promotion import LARGEST_EXPONENT
from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule, unfixable
from etnpu.backends.qualcomm.builders.op_sequence import OpSequence
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.rewrite.rule import Need, Stage, cpu, static_shapes
from etnpu.backends.transforms.rewrite.samples import between, distinct, sample
from etnpu.backends.transforms.rewrite.why import SPEED, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.kinds import Kind, is_dequantize, is_op, is_quantize
from etnpu.exir.graph.op import Op, is_tensor, same_shape

aten = torch.ops.aten

_NEARLY_SYMMETRIC = 0.15  # Of half the codes. The fault was seen up to 0.08, and not at 0.15.


@rule(
    *(aten.add, aten.sub, aten.subtract, aten.rsub),
    when=lambda op: op.get("alpha", 1) != 1,
    needs=[Need("numbers, not masks", lambda op: isinstance(op["alpha"], int | float) and op.dtype != torch.bool)],
    otherwise=cpu("QNN's builder ignores alpha", hidden_from=[stock.DecomposeBinaryAlpha]),
    on=Trait.QNN,
    why=STOCK_BUG.wrong_values,
    samples=[sample(lambda x, y: (x.add(x, alpha=2), torch.rsub(x, y, alpha=2), x.sub(3, alpha=0.5)), (3, 4), (4,))],
)
def alpha(op: Op, build: Builder) -> Node:
    """Stock drops the `alpha` of `rsub`, and applies that of `x.add(x)` twice. The operand is multiplied first."""
    name = "self" if op.is_(aten.rsub) else "other"
    operand, factor = op[name], op["alpha"]
    scaled = build.times(build.cast(operand, op.dtype), factor) if is_tensor(operand) else operand * factor
    return build.update(**{name: scaled}, alpha=1)


@rule(
    aten.pow,
    when=lambda op: op.is_float and (op.number("exponent") or 0) > 0 and not _broadcasts_base(op),
    at=Stage.ENCODED,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: [(x * (x > 0) / 2) ** n for n in (1, 2, 3, 0.5, 1.5, 10, 11)], (4, 8), modes="fp16")],
)
def power_of_negative_zero(op: Op, build: Builder) -> Node:
    """In fp16, HTP's power of -0.0 is not zero. It becomes products, a root, or a power of the absolute value."""
    x, exponent = op["self"], op.number("exponent") or 0
    if exponent == 0.5:
        return build(aten.sqrt.default, x)
    if exponent == 1:
        return build(aten.mul.Tensor, x, 1.0)
    if exponent in range(2, LARGEST_EXPONENT + 1):
        return functools.reduce(functools.partial(build, aten.mul.Tensor), [x] * int(exponent))
    power = build.again(self=build(aten.abs.default, x))
    return build(aten.mul.Tensor, power, build(aten.sign.default, x)) if exponent % 2 == 1 else power


def _has_expanded_divisor(op: Op) -> bool:
    return is_op(op["other"], Kind.EXPAND) and is_tensor(op["self"]) and same_shape(op.source.shape, op.shape)


@rule(
    aten.div.Tensor,
    when=_has_expanded_divisor,
    at=Stage.ANNOTATION,
    why=SPEED,
    samples=[sample(F.normalize, (1, 384), modes="8a8w 16a8w")],
)
def expanded_divisor(op: Op, build: Builder) -> Node:
    """Quantized, the expansion in `normalize` can cost more than a whole encoder. The division broadcasts instead."""
    return build.update(other=op.operand("other")["self"])


def _broadcasts_base(power: Op) -> bool:
    return not same_shape(power.source.shape, power.shape)


@rule(
    aten.pow.Tensor_Tensor,
    when=lambda op: op.source.encoding and _broadcasts_base(op),
    at=Stage.DELEGATE,
    otherwise=cpu("HTP does not broadcast the base of a quantized power"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x, base: (2.0**x, base**x), (2, 8), between(1, 2, 2, 1), modes="8a8w 16a8w")],
)
def quantized_power_base(op: Op, build: Builder) -> Node:
    """HTP's quantized power broadcasts its exponent but not its base, which is expanded first."""
    return with_first_expanded(op, build)


@unfixable(
    aten.pow,
    otherwise=cpu("this HTP does not broadcast the base of an fp16 power"),
    on=Trait.V68,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: 2.0**x, (1, 2, 6, 6), modes="fp16", whole=False, socs="SM8350")],
)
def float_power_base(op: Op) -> bool:
    """An fp16 power does not broadcast its base."""
    return op.is_float and _broadcasts_base(op)


def _floors_16_bits(op: Op) -> bool:
    return op.dtype.is_floating_point and op.encoding is not None and op.encoding.bits > 8


_WRONG_QUOTIENT = cpu("HTP's 16-bit floor division can be off by one")
_WHOLE = functools.partial(torch.arange, -12.0, 12.0)


@rule(
    aten.floor_divide.default,
    when=_floors_16_bits,
    at=Stage.BUILD,
    on=Trait.FP16,
    otherwise=_WRONG_QUOTIENT,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: (x // 2, x // -0.5), each, modes="16a8w") for each in (_WHOLE, distinct(24))],
)
def floor_division_in_float(op: Op, qnn: OpSequence) -> Any:
    """In 16 bits, `//` can be off by one where the quotient is whole. It is computed in fp16, which keeps it whole."""
    quotient = qnn.step(qnn_ops.OpElementWiseDivide, *map(qnn.dequantized, op.args))
    return qnn.quantized(qnn.step(qnn_ops.OpElementWiseFloor, quotient))


@rule(
    aten.floor_divide.default,
    when=_floors_16_bits,
    at=Stage.EDGE,
    on=Trait.V68_OR_NO_FP16,
    otherwise=_WRONG_QUOTIENT,
    why=QNN_2_51_FAULT.refusal,
    samples=[sample(lambda x: x // -0.7, distinct(24), modes="16a8w", socs=soc) for soc in ("SM7675", "SM8350")],
)
def floor_division_in_16_bits(op: Op, build: Builder) -> Node:
    """V68 cannot compile it, and there is no floor in fp16 to turn to. It becomes a quantized division and a floor."""
    result: Any = op.encoding
    low, high = result.range
    return build(aten.floor.default, build.encode(build(aten.div.Tensor, *op.args), result.spanning(low - 1, high + 1)))


@rule(
    aten.reciprocal,
    when=lambda op: op.is_float and op.source.is_float,
    at=Stage.EDGE,
    why=STOCK_BUG.refusal,
    samples=[sample(lambda x: torch.renorm(x, 2, 0, 0.0) + x, (3, 4), modes="fp16")],
)
def late_reciprocal(op: Op, build: Builder) -> Node:
    """HTP has none, and stock misses those that decompositions make. It is a division."""
    return build(aten.div.Tensor, 1.0, op["self"])


def _factor(product: Op) -> tuple[float, str] | None:
    """The one number in a product, and the name of its other operand."""
    pairs = (("other", "self"), ("self", "other")) if product.is_(aten.mul) else ()
    return next(((number, rest) for name, rest in pairs if (number := product.number(name)) is not None), None)


def _negative_term(op: Op) -> str | None:
    """In a sum of two multiples with opposite signs, the name of the negative one."""
    factors = {name: is_tensor(op[name]) and _factor(op.operand(name)) for name in ("self", "other")}
    negative = [name for name, factor in factors.items() if factor and factor[0] < 0]
    return negative[0] if all(factors.values()) and len(negative) == 1 and op.dtype.is_floating_point else None


@rule(
    aten.add.Tensor,
    when=_negative_term,
    at=Stage.ANNOTATION,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x, y: (x * -1.1 + y * 2, 3 * y + x * -1.3), (3, 4), (3, 4), modes="8a8w")],
)
def sum_of_opposite_multiples(op: Op, build: Builder) -> Node:
    """In 8 bits, HTP loses the sign in `x * -a + y * b`. It becomes a difference."""
    name: Any = _negative_term(op)
    factor, rest = _factor(op.operand(name)) or (0, "")
    taken = build.reshape(build(aten.mul.Tensor, op.operand(name)[rest], -factor), op.operand(name).shape)
    return build(aten.sub.Tensor, op["other" if name == "self" else "self"], taken)


def _single_operands(product: Op) -> list[str]:
    names = ("self", "other") if product.is_(aten.mul) else ()
    return [name for name in names if not is_tensor(product[name]) or product.operand(name).value.numel() == 1]


def _computed_multiples(op: Op) -> dict[str, str]:
    """In a sum of two multiples, the terms whose factor is known only at run time, with the name of that factor."""
    if not all(map(is_tensor, op.args[:2])) or not op.dtype.is_floating_point:
        return {}
    singles = {term: _single_operands(op.operand(term)) for term in ("self", "other")}
    if any(len(names) != 1 for names in singles.values()):
        return {}
    return {term: name for term, (name,) in singles.items() if op.operand(term).number(name) is None}


@rule(
    aten.add.Tensor,
    when=_computed_multiples,
    needs=[static_shapes],
    at=Stage.ANNOTATION,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda x, y, a: (x * a + y * 2, -a * x + a * y), (3, 3), (3, 3), lambda: torch.tensor(-0.7), modes="8a8w"
        )
    ],
)
def sum_of_computed_multiples(op: Op, build: Builder) -> Node:
    """In 8 bits, HTP can lose a computed factor's sign in `x * a + y * b`. Expanding it keeps the ops apart."""
    term, name = next(iter(_computed_multiples(op).items()))
    product = op.operand(term)
    factor = build(aten.expand.default, build.reshape(product[name], [1] * product.rank), product.shape)
    return build.update(**{term: build(aten.mul.Tensor, product["other" if name == "self" else "self"], factor)})


def _nearly_symmetric_factor(op: Op) -> Node | None:
    """The Q of a broadcast factor of a product that is summed."""
    readers = [each for q in op.node.users for dq in q.users for each in dq.users]
    if not op.encoding or not any(is_op(reader, aten.sum, aten.mean) for reader in readers):
        return None
    for factor in map(Op, filter(is_dequantize, op.node.all_input_nodes)):
        codes, encoding = factor.source, factor.encoding
        if encoding and encoding.bits > 8 and is_quantize(codes.node) and not same_shape(factor.shape, op.shape):
            middle = (encoding.lowest + encoding.highest + 1) // 2
            if 0 < abs(encoding.zero_point - middle) < _NEARLY_SYMMETRIC * (encoding.highest - middle):
                return codes.node
    return None


@rule(
    aten.mul.Tensor,
    when=_nearly_symmetric_factor,
    at=Stage.EDGE,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda x, y, z: (x * (y - z)).sum(1),
            *(between(1, 2, 2, 2), lambda: torch.tensor([[4.0, 1.0]]), lambda: torch.tensor([[1.0, 4.5]])),
            modes="16a8w",
        )
    ],
)
def nearly_symmetric_factor(op: Op, build: Builder) -> Node:
    """In a 16-bit sum of products, HTP takes a nearly symmetric range for symmetric, and clips. It is widened."""
    codes: Any = _nearly_symmetric_factor(op)
    given: Any = Op(codes).encoding
    middle = (given.lowest + given.highest + 1) // 2
    symmetric = replace(given, scale=max(map(abs, given.range)) / (given.highest - middle), zero_point=middle)
    encode_anew(codes, symmetric)
    return op.node


def encode_anew(codes: Node, encoding: Encoding) -> None:
    for node in (codes, *codes.users):
        node.args = (node.args[0], *encoding.arguments)


def _adds_nothing(op: Op) -> bool:
    is_alike = is_tensor(op["self"]) and (op.source.dtype, op.source.shape) == (op.dtype, op.shape)
    return op.number("other") == 0 and op.dtype.is_floating_point and is_alike


def _from_zero(x: Tensor) -> Tensor:
    first, second = x.sigmoid().unbind(1)
    return torch.stack([state := first + 0.0, second + 0.9 * state], 1)


@rule(
    *(aten.add.Tensor, aten.sub.Tensor),
    when=_adds_nothing,
    needs=[static_shapes],
    at=Stage.ANNOTATION,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(_from_zero, (1, 2, 8), modes="8a8w", tolerance=0.03)],
)
def sum_with_zero(op: Op, build: Builder) -> Node:
    """HTP drops it, and with it the change of encoding, as in the first step of a recurrence. It is left out."""
    return build(aten.clone.default, op["self"])


@unfixable(
    aten.mul.Tensor,
    otherwise=cpu("HTP crashes on a 3-d convolution of a product with zero"),
    why=QNN_2_51_FAULT.crash,
    samples=[
        sample(
            lambda conv, x: conv(x * 0),
            (1, 2, 4, 4, 4),
            layer=lambda: torch.nn.Conv3d(2, 3, 2),
            modes="fp16",
            whole=False,
        )
    ],
)
def zeros_for_a_3d_convolution(op: Op) -> bool:
    """The emulator crashes on a 3-d convolution of `x * 0` in fp16."""
    is_zero = op.is_float and op.rank == 5 and op.number("other") == 0
    return is_zero and any("conv" in Op(user).name for user in op.node.users)
