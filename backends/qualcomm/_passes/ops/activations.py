"""Clamps, extremes and activations that HTP computes wrongly."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.barrier import barrier
from etnpu.backends.qualcomm._passes.ops.pointwise import encode_anew
from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.rewrite.rule import Stage, cpu, static_shapes
from etnpu.backends.transforms.rewrite.samples import integers, sample
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import is_dequantize
from etnpu.exir.graph.op import Op

aten = torch.ops.aten

_MOST_MAGNIFICATION = 1024  # The fault was seen at 8,000, and not at 4,000.


def _bounds(op: Op) -> list[Any]:
    return op.args[1:3]


@rule(
    *(aten.clamp.default, aten.clip.default, aten.hardtanh),
    when=lambda op: all(isinstance(n, int | float) for n in _bounds(op)) and operator.ge(*_bounds(op)),
    otherwise=cpu("HTP fails on a clamp whose bounds leave no range"),
    why=QNN_2_51_FAULT.crash,
    samples=[
        sample(
            lambda i, x: (i.clamp(0, 0) + i, x.clamp(2, 1) + x, F.hardtanh(i, 0.0, 0.0)),
            integers(4),
            (4,),
            modes="fp16",
        )
    ],
)
def clamp_to_a_point(op: Op, build: Builder) -> Node:
    """Where the bounds leave no range, HTP fails when it runs. It becomes `maximum` and `minimum`."""
    low, high = (build.tensor(bound, op.dtype) for bound in _bounds(op))
    return build(aten.minimum.default, build(aten.maximum.default, build.cast(op["self"], op.dtype), low), high)


@rule(
    aten.relu,
    when=lambda op: op.is_float and op.rank == 5,
    at=Stage.DELEGATE,
    on=Trait.V68,
    otherwise=cpu("this HTP crashes on an fp16 ReLU of rank 5"),
    why=QNN_2_51_FAULT.crash,
    samples=[sample(torch.relu, (2, 3, 4, 5, 6), modes="fp16", socs="SM8350")],
)
def float_relu_of_rank_5(op: Op, build: Builder) -> Node:
    """In fp16 it crashes when it runs. It becomes `maximum`."""
    return build(aten.maximum.default, op["self"], build(aten.full.default, [1] * op.rank, 0.0, dtype=op.dtype))


@rule(
    aten.hardsigmoid,
    when=lambda op: op.is_float and sum(size > 1 for size in op.shape) > 1,
    needs=[static_shapes],
    at=Stage.DELEGATE,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: F.hardsigmoid(x.softmax(-1) * 9), (12, 17, 96), modes="fp16")],
)
def float_hardsigmoid(op: Op, build: Builder) -> Node:
    """In fp16 it can be wrong in some rows after a norm, a softmax or a sigmoid. It becomes a clamp of a line."""
    slope, offset = (build(aten.full.default, [1] * op.rank, each, dtype=op.dtype) for each in (1 / 6, 0.5))
    line = build(aten.add.Tensor, build(aten.mul.Tensor, op["self"], slope), offset)
    return build(aten.clamp.default, line, 0.0, 1.0)


def _bounds_beyond_zero(op: Op) -> list[bool]:
    """Whether the lower bound is above zero, and the upper one below it, by at least half a step."""
    (low, high), slack = _bounds(op), op.encoding.scale / 2 if op.encoding else math.inf
    return [isinstance(low, int | float) and low > slack, isinstance(high, int | float) and high < -slack]


@rule(
    aten.clamp.default,
    aten.hardtanh,
    when=lambda op: any(_bounds_beyond_zero(op)),
    at=Stage.EDGE,
    otherwise=cpu("HTP loses a quantized clamp's bound that excludes zero"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: ((x * 0.5).clamp(min=0.3), (x + 0.5).clamp(-1, -0.3)), (3, 8), modes="8a8w 16a8w")],
)
def clamp_that_excludes_zero(op: Op, build: Builder) -> Node:
    """HTP merges a clamp into a sum or a product as the range of its encoding, which always holds zero.

    It becomes `maximum` and `minimum`.
    """
    result = op["self"]
    with build.encoded(op.encoding):
        for bound, limit in zip(_bounds(op), (aten.maximum.default, aten.minimum.default)):
            if bound is not None:
                result = build(limit, result, build(aten.full.default, [1] * op.rank, bound, dtype=op.dtype))
    return result


def _finest_scale(op: Op) -> float:
    operands = (Op(each).encoding for each in op.node.all_input_nodes if is_dequantize(each))
    return max((each.scale for each in operands if each), default=0) / _MOST_MAGNIFICATION


@rule(
    *(aten.relu, aten.clamp, aten.hardtanh, aten.maximum, aten.minimum),
    when=lambda op: op.encoding and op.encoding.bits > 8 and op.encoding.scale < _finest_scale(op),
    at=Stage.EDGE,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(torch.relu, lambda: torch.tensor([-1, -5, -8, 2.0**-10]), modes="16a8w")],
)
def nearly_all_cut_off(op: Op, build: Builder) -> Node:
    """In 16 bits, it is wrong if its result's steps are thousands of times finer than its operand's. They widen."""
    given: Any = op.encoding
    for codes in list(op.node.users):
        encode_anew(codes, replace(given, scale=_finest_scale(op)))
    return op.node


def _compares_two_images(op: Op) -> bool:
    if not (op.encoding and op.encoding.bits == 8 and op.rank == 4):
        return False
    return all(not each.is_weight and each.shape == op.shape for each in map(op.operand, ("self", "other")))


@rule(
    *(aten.maximum, aten.minimum),
    when=_compares_two_images,
    at=Stage.DELEGATE,
    otherwise=cpu("HTP's 8-bit maximum of two images is wrong"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda layer, x: (layer(torch.maximum(x, x * 0.5)), layer(torch.minimum(x, x.flip(1)))),
            (1, 16, 12, 16),
            layer=lambda: torch.nn.Conv2d(16, 16, 3, padding=1),
            modes="8a8w",
        )
    ],
)
def extreme_of_two_images(op: Op, build: Builder) -> Node:
    """In 8 bits and at some heights, a convolution reads garbage from it. It becomes a comparison and a select."""
    is_first = build(aten.gt.Tensor if op.is_(aten.maximum) else aten.lt.Tensor, op["self"], op["other"])
    return build.as_original(build(aten.where.self, is_first, op["self"], op["other"]))


@rule(
    *(aten._softmax, aten._safe_softmax),
    when=lambda op: op.encoding and op.encoding.bits == 8 and op.encoding.range[0] < 0,
    at=Stage.EDGE,
    otherwise=cpu("HTP's 8-bit softmax ignores its result's zero point"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda x: (torch.cat([x.softmax(-1), x], -1), F.pad(x.softmax(1), (1, 1), value=-3.0)), shape, modes="8a8w"
        )
        for shape in ((1, 33, 96), (1, 4, 6, 8))
    ],
)
def softmax_beside_negatives(op: Op, build: Builder) -> Node:
    """In 8 bits it ignores the zero point that a join with negative values gives it. It gets its own range."""
    shared: Any = op.encoding
    return barrier(build, build.encode(build.again(), shared.spanning(0, min(1.0, shared.range[1]))))
