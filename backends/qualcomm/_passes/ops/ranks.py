"""Ops in other ranks than the one that HTP has them in."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule, unfixable
from etnpu.backends.transforms.ops.frames import from_rows, reshaped, rows, with_batch
from etnpu.backends.transforms.ops.moments import affine
from etnpu.backends.transforms.ops.pool_windows import UNIT_WINDOW, window_of
from etnpu.backends.transforms.rewrite.rule import Stage, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import masks, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op

aten = torch.ops.aten

_RANKS = {
    **dict.fromkeys((aten.avg_pool2d, aten.max_pool2d, aten.adaptive_avg_pool2d, aten.adaptive_max_pool2d), 4),
    **dict.fromkeys((aten.pixel_shuffle, aten.pixel_unshuffle), 4),
    aten.avg_pool3d: 5,
}


@rule(
    *_RANKS,
    when=lambda op: op.rank < _RANKS[op.aten.overloadpacket] and isinstance(op.node.meta["val"], Tensor),
    needs=[static_shapes, floats],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: (F.avg_pool2d(x, 2), F.max_pool2d(x, 2), F.pixel_shuffle(x, 2)), (4, 4, 6))],
)
def pool_without_batch(op: Op, build: Builder) -> Node:
    """A pool or a pixel shuffle with no batch dim gets one."""
    return with_batch(op, build)


@rule(
    *(aten.avg_pool1d, aten.max_pool1d),
    needs=[static_shapes, floats],
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x: [y for f in (F.avg_pool1d, F.max_pool1d) for y in (f(x, 2), f(x[0], 3, 2, 1))], (2, 3, 7))
    ],
)
def pool1d(op: Op, build: Builder) -> Node:
    """A 2-d pool of one row."""
    *batch, channels, length = op.source.shape
    window = {name: [unit, *window_of(op, name)] for name, unit in UNIT_WINDOW.items() if name in op}
    pool = aten.avg_pool2d.default if op.is_(aten.avg_pool1d) else aten.max_pool2d.default
    return reshaped(op, build, pool, self=[math.prod(batch), channels, 1, length], **window)


@rule(
    aten.stack,
    when=lambda op: op.dtype == torch.bool,
    needs=[static_shapes],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda a, b: torch.stack([a, b], 1), masks(3, 4), masks(3, 4), modes="fp16")],
)
@formula
def stack_of_masks(tensors: list[Tensor], dim: int) -> Tensor:
    """HTP's Pack takes no masks. It becomes a `cat`."""
    return torch.cat([each.unsqueeze(dim) for each in tensors], dim)


@rule(
    aten.matmul,
    aten.linear,
    when=lambda op: any(Op(operand).rank == 1 for operand in op.args[:2]),
    needs=[static_shapes, floats],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x, v: (x @ v, v @ x.mT, v @ v, F.linear(v, x[0])), (2, 3, 4), (4,), tolerance=0.02)],
)
@formula
def product_with_a_vector(x: Tensor, other: Any = None, weight: Any = None, bias: Tensor | None = None) -> Tensor:
    """The vector becomes a row or a column."""
    x = x[None] if x.dim() == 1 else x
    if other is None:
        return F.linear(x, weight[None] if weight.dim() == 1 else weight, bias)
    return x @ (other[:, None] if other.dim() == 1 else other)


@rule(
    aten.layer_norm,
    aten.rms_norm,
    when=lambda op: len(op["normalized_shape"]) > 1 or op.rank == 1,
    needs=[static_shapes, floats],
    why=MISSING_FORM.refusal,
    samples=[
        sample(operator.call, (2, 3, 4), layer=functools.partial(norm, [3, 4]), tolerance=0.01)
        for norm in (nn.LayerNorm, nn.RMSNorm)
    ],
)
def norm_of_several_dims(op: Op, build: Builder) -> Node:
    """HTP normalizes the last dim, so the dims are merged."""
    size = math.prod(op["normalized_shape"])
    merged = {name: [size] for name in ("normalized_shape", "weight", "bias") if op.get(name)}
    return reshaped(op, build, **merged, input=[op.value.numel() // size, size])


@rule(
    aten.repeat,
    when=lambda op: op.source.rank < op.rank,
    needs=[static_shapes],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: x.repeat(2, 3), (4,))],
)
def repeat_into_more_dims(op: Op, build: Builder) -> Node:
    """The tensor gets the new dims first."""
    return reshaped(op, build, self=[1] * (op.rank - op.source.rank) + op.source.shape)


@rule(
    aten.instance_norm,
    when=lambda op: op["use_input_stats"] and op["running_mean"] is None and (op.shape[0] > 1 or op.rank != 4),
    needs=[static_shapes, floats],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x, w: F.instance_norm(x, weight=w, bias=w), (2, 3, 8), (3,), tolerance=0.01)],
)
@formula
def instance_norm_of_a_batch(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """HTP's takes one image. Any other is a layer norm of each channel."""
    planes = x.reshape(*x.shape[:2], -1)
    return affine(F.layer_norm(planes, planes.shape[2:], eps=eps), weight, bias)


@rule(
    aten.layer_norm,
    when=lambda op: op["weight"] is None,
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: F.layer_norm(x, [8]), (2, 3, 8), modes="16a8w")],
)
def layer_norm_without_weight(op: Op, build: Builder) -> Node:
    """In 16 bits HTP needs one, so it gets ones."""
    ones = torch.ones(op["normalized_shape"], dtype=op.dtype)
    return build.update(weight=build.constant(ones, "weight"), bias=op["bias"] or build.constant(ones * 0, "bias"))


def _is_across(op: Op) -> bool:
    """A softmax over an image's channels is left to the choice of layouts."""
    is_over_channels = op.is_(aten.softmax) and op.rank == 4 and op["dim"] % 4 == 1
    return op.rank > 0 and op["dim"] % op.rank != op.rank - 1 and not is_over_channels


@rule(
    aten.softmax.int,
    aten.log_softmax.int,
    when=lambda op: _is_across(op) and op.dtype == op.source.dtype,
    needs=[static_shapes, floats],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: (x.log_softmax(1), x[0].softmax(0)), (2, 5, 3), tolerance=0.01)],
)
@formula
def softmax_along_any_dim(x: Tensor, dim: int, op: Op) -> Tensor:
    """The dim is moved last."""
    return from_rows(op.aten(rows(x, dim), -1), x, dim)


@rule(
    aten._log_softmax,
    when=lambda op: op.is_float and op.rank > 0 and op.shape[op["dim"]] == 1,
    at=Stage.LAID_OUT,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: x.log_softmax(1) + x, (3, 1), modes="fp16")],
)
def log_softmax_of_one(op: Op, build: Builder) -> Node:
    """In fp16, HTP takes another dim in place of one of size 1. The result is zero."""
    return build(aten.sub.Tensor, op["self"], op["self"])


def _doubles_a_constant(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    half = x.clone().fill_(1).chunk(2, -1)[1]
    return half + half, y.tanh()


@unfixable(
    *(aten.add, aten.sub, aten.mul, aten.div),
    otherwise=cpu("HTP's compiler garbles arithmetic on fp16 constants of rank 5"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(_doubles_a_constant, (1, 4, 4, 5, 6), (3, 4), modes="fp16", whole=False)],
)
def constants_of_rank_5(op: Op) -> bool:
    """Arithmetic on constants alone is not folded if it is an output. In fp16 and five dims, HTP gets it wrong."""
    return op.rank == 5 and op.is_float and all(Op(node, op.stored).is_weight for node in op.node.all_input_nodes)
