"""Masks, integers, positions and casts."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etnpu.backends.arm._passes.ops.int64_range import is_marked_wide
from etnpu.backends.arm._passes.ops.registry import Profile, rule, unfixable
from etnpu.backends.transforms.ops.lookups import (
    holds_positions,
    indices_by_dim,
    may_be_negative,
    with_positions_from_start,
)
from etnpu.backends.transforms.precision.masks import HUGE
from etnpu.backends.transforms.rewrite.rule import Need, Stage, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import distinct, integers, masks, sample
from etnpu.backends.transforms.rewrite.types import narrower_operands, promote, truncated
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import is_dequantize
from etnpu.exir.graph.op import Op, dtype_of, is_integer, is_tensor, shape_of
from etnpu.exir.graph.reasons import Cause

aten = torch.ops.aten

_CAST = torch.ops.dim_order_ops._to_dim_order_copy
_LOGICAL = aten.logical_and, aten.logical_or, aten.logical_xor
_BITWISE = aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.bitwise_not
_SHIFTS = aten.bitwise_left_shift, aten.bitwise_right_shift, aten.__lshift__, aten.__rshift__
_REDUCTIONS = aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.sum, aten.cumsum, aten.prod
_PRODUCTS = aten.mm, aten.bmm, aten.addmm, aten.linear, aten.convolution


def _is_pointwise(op: Op) -> bool:
    return (torch.Tag.pointwise in op.aten.tags or op.is_(aten.floor_divide)) and not op.is_(aten.clone)


def _int32(*shape: int) -> Any:
    return integers(*shape, dtype=torch.int32)


@rule(
    when=lambda op: _is_pointwise(op) and not op.aten._schema.is_mutable and narrower_operands(op),
    at=Stage.ANNOTATION | Stage.EDGE,
    otherwise=cpu("TOSA promotes no types", Cause.DTYPE),
    why=STOCK_BUG.exception,
    samples=[
        sample(lambda m, i: (m.cos(), i * 0.5, i < 1.5, i + m), masks(8), _int32(8), modes="tosa-fp", whole=False),
        sample(lambda x, i: (x.clamp(max=i), (i > 0) // 2), (8,), _int32(8), modes="tosa-int", whole=False),
    ],
)
def mixed_kinds(op: Op, build: Builder) -> Node:
    """Masks, integers and floats in one op, as in `i * 0.5` or `i.exp()`, get explicit casts."""
    return promote(op, build)


def _numbers(op: Op) -> dict[str, Node]:
    return {name: op[name] for name in ("self", "other") if name in op and dtype_of(op[name]) != torch.bool}


@rule(
    *_LOGICAL,
    aten.logical_not,
    aten.any,
    when=_numbers,
    at=Stage.EDGE,
    on=Profile.FP,
    otherwise=cpu("TOSA's logical ops take only masks", Cause.DTYPE),
    why=STOCK_BUG.exception,
    samples=[sample(lambda x: (x.relu().all(1), x.relu().logical_xor(x)), (8, 2), modes="tosa-fp")],
)
def logic_of_numbers(op: Op, build: Builder) -> Node:
    """A logical op of numbers aborts. They are compared with zero."""
    return build.update(**{name: build(aten.ne.Scalar, node, 0) for name, node in _numbers(op).items()})


@rule(
    aten.add.Tensor,
    aten.maximum,
    aten.minimum,
    when=lambda op: op.dtype == torch.bool and is_tensor(op["other"]) and op.get("alpha", 1),
    at=Stage.EDGE,
    why=STOCK_BUG.exception,
    samples=[sample(lambda m, n: (m + n, m.maximum(n), m.minimum(n)), masks(2, 8), masks(2, 8), modes="tosa-fp")],
)
def sum_of_masks(op: Op, build: Builder) -> Node:
    """A sum, maximum or minimum of masks aborts. It is a logical op."""
    return build((aten.logical_and if op.is_(aten.minimum) else aten.logical_or).default, op["self"], op["other"])


def _has_two_ranks(op: Op) -> bool:
    return op.dtype == torch.bool and len({tensor.dim() for tensor in op.tensors}) > 1


@rule(
    *_LOGICAL,
    *_BITWISE,
    when=_has_two_ranks,
    needs=[static_shapes],
    at=Stage.EDGE,
    otherwise=cpu("TOSA's logical ops need operands of one rank", Cause.SHAPE),
    why=STOCK_BUG.crash,
    samples=[sample(lambda m, n: m.logical_or(n), masks(2, 8), masks(8), modes="tosa-fp tosa-int")],
)
def masks_of_two_ranks(op: Op, build: Builder) -> Node:
    """A logical op that broadcasts over ranks makes an invalid graph. The lower rank gets unit dims."""
    operands = {name: op.operand(name) for name in ("self", "other")}
    return build.update(
        **{name: build.reshape(x.node, [1] * (op.rank - x.rank) + x.shape) for name, x in operands.items()}
    )


@unfixable(
    otherwise=cpu("TOSA has no such arithmetic on masks", Cause.DTYPE),
    why=STOCK_BUG.exception,
    samples=[sample(lambda m, x: (m.amax(0), m.sign(), x.abs()), masks(2, 8), (4,), modes="tosa-fp", whole=False)],
)
def arithmetic_on_masks(op: Op) -> bool:
    """Only logic, selection, equality, products and sums are lowered for masks."""
    logic = *_LOGICAL, *_BITWISE, aten.logical_not, aten.where, aten.masked_fill, aten.eq, aten.ne, aten.mul, aten.sum
    computes = _is_pointwise(op) or op.is_(*_REDUCTIONS)
    return computes and not op.is_(*logic) and is_tensor(op.get("self")) and dtype_of(op["self"]) == torch.bool


@unfixable(
    on=Profile.ONLY_FP,
    otherwise=cpu("the FP profile has no such arithmetic on integers", Cause.DTYPE),
    why=STOCK_BUG.exception,
    samples=[
        sample(lambda i: (i.abs(), i.amax(0), i.clamp(0, 2), i @ i, i + i), _int32(4, 4), modes="tosa-fp", whole=False)
    ],
)
def arithmetic_on_integers(op: Op) -> bool:
    """The FP profile adds, multiplies, divides and shifts integers, and aborts on the rest."""
    lacking: tuple[Any, ...] = (
        aten.abs,
        aten.neg,
        aten.sign,
        aten.ceil,
        aten.floor,
        aten.round,
        aten.maximum,
        aten.minimum,
    )
    lacking += aten.clamp, aten.hardtanh, aten.relu, *_REDUCTIONS, *_PRODUCTS
    return op.is_(*lacking) and is_integer(op.source.dtype)


@rule(
    _CAST,
    when=lambda op: op.dtype in (torch.int8, torch.int16) and op.source.is_float,
    needs=[floats],
    at=Stage.EDGE,
    on=Profile.FP,
    why=STOCK_BUG.wrong_values,
    samples=[sample(lambda x: (x.char(), x.short()), distinct(16), modes="tosa-fp")],
)
def float_to_short_integer(op: Op, build: Builder) -> Node:
    """TOSA's cast rounds to nearest, which stock mends only for int32. The fraction is dropped first."""
    return build.update(self=truncated(build, op["self"]))


@rule(
    aten.softmax.int,
    aten.log_softmax.int,
    when=lambda op: op.dtype != op.source.dtype,
    at=Stage.ANNOTATION,
    why=STOCK_BUG.exception,
    samples=[sample(lambda i: i.softmax(1, torch.float32), _int32(2, 4), modes="tosa-int", whole=False)],
)
def softmax_with_a_type(op: Op, build: Builder) -> Node:
    """The quantizer drops a softmax's `dtype`. It becomes a cast."""
    return build.update(self=build.cast(op["self"], op.dtype), dtype=None)


@unfixable(
    otherwise=cpu("it reads an int64 constant with values that int32 cannot hold", Cause.DTYPE),
    why=STOCK_BUG.exception,
    samples=[sample(lambda x: (x + torch.tensor([2**40, 1])).relu(), (2,), modes="tosa-fp", whole=False)],
)
def wide_constant(op: Op) -> bool:
    """Stock takes any int64 constant, and aborts if int32 cannot hold it.

    A cast to int32 is let through to that error: the quantizer adds such casts, and the CPU would wrap.
    """
    return any(map(is_marked_wide, op.node.all_input_nodes)) and op.node.kwargs.get("dtype") is not torch.int32


@rule(
    aten.index.Tensor,
    aten.index_put.default,
    when=lambda op: any(may_be_negative(op, index) for index in indices_by_dim(op).values()),
    needs=[
        static_shapes,
        Need("positions, not a mask", lambda op: all(map(holds_positions, indices_by_dim(op).values()))),
    ],
    why=STOCK_BUG.crash,
    samples=[
        sample(
            lambda x, i: (x.abs()[[-1, 0]], x.abs()[:, i]),
            *((3, 4), integers(2, low=-4, high=0, dtype=torch.int32)),
            modes="tosa-fp tosa-int",
            whole=False,
        )
    ],
)
def negative_positions(op: Op, build: Builder) -> Node:
    """TOSA's gather and scatter are undefined at negative positions. They are counted from the start."""
    return with_positions_from_start(op, build)


@rule(
    *(aten.scatter.src, aten.scatter_add, aten.scatter_reduce),
    when=lambda op: op.dtype == torch.int64,
    at=Stage.ANNOTATION,
    why=STOCK_BUG.exception,
    samples=[
        sample(
            lambda m, j: (m * 2).scatter_add(0, torch.tensor([2, 0]), j),
            masks(3),
            integers(2),
            modes="tosa-int",
            whole=False,
        )
    ],
)
def scatter_of_int64(op: Op, build: Builder) -> Node:
    """The quantizer narrows only some int64 tensors, and then aborts on two types. Both operands are narrowed."""
    return build.cast(build.again(**{name: build.cast(op[name], torch.int32) for name in ("self", "src")}), op.dtype)


@rule(
    *(aten.argmax.default, aten.argmin.default),
    when=lambda op: op["dim"] is not None and op.source.rank > 0,
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: ((x + x).argmax(1), x.argmin(0, True)), distinct(3, 4), modes="u85", whole=False)],
)
def position_as_int32(op: Op, build: Builder) -> Node:
    """TOSA has only the largest value's position, in int32, and Vela only along the last dim. The CPU widens it."""
    dim = op["dim"] % op.source.rank
    x = build.times(op["self"], -1 if op.is_(aten.argmin) else 1)
    if dim < op.source.rank - 1:
        x = build(aten.permute.default, x, [*(each for each in range(op.source.rank) if each != dim), dim])
    narrow = build(_CAST.default, build(aten.argmax.default, x, op.source.rank - 1), dtype=torch.int32)
    return build(aten._to_copy.default, build.reshape(narrow, op.shape), dtype=torch.int64)


@rule(
    aten.argmax.default,
    when=lambda op: is_dequantize(op["self"]),
    at=Stage.EDGE,
    why=STOCK_BUG.refusal,
    samples=[sample(lambda x: (x + x).argmax(1), distinct(3, 4), modes="u85", whole=False)],
)
def position_among_codes(op: Op, build: Builder) -> Node:
    """Stock takes its operand for a float. It reads the codes, which have the same order."""
    return build.update(self=op.source.source.node)


def _chosen_numbers(op: Op) -> dict[str, Any]:
    """Those that are no mask's value, and no tensor with dims."""
    numbers = {name: op.number(name) for name in ("self", "other") if not (is_tensor(op[name]) and shape_of(op[name]))}
    return {name: value for name, value in numbers.items() if value is not None and abs(value) < HUGE}


@rule(
    aten.where,
    when=lambda op: op.is_float and op.rank and "other" in op and _chosen_numbers(op),
    at=Stage.ANNOTATION,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: (x.tanh().where(x > 0, 0.0), x.atan2(x.flip(0))), distinct(8), modes="u85")],
)
def choice_of_a_number(op: Op, build: Builder) -> Node:
    """The quantizer leaves a number in float, and so the whole choice. It becomes a constant of the result's rank."""
    numbers = _chosen_numbers(op).items()
    values = {name: build.constant(torch.full([1] * op.rank, value, dtype=op.dtype)) for name, value in numbers}
    return build(aten.where.self, op["condition"], *(values.get(name) or op[name] for name in ("self", "other")))


@unfixable(
    aten.cumsum,
    otherwise=cpu("TOSA has no running sum of integers", Cause.DTYPE),
    why=STOCK_BUG.exception,
    samples=[sample(lambda i: i.cumsum(0, dtype=torch.int32), _int32(8), modes="tosa-int", whole=False)],
)
def running_sum_of_integers(op: Op) -> bool:
    """Stock makes it a convolution, which takes no int32."""
    return not op.is_float
