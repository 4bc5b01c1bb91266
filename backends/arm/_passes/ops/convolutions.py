"""Pools, convolutions and resizes."""

from __future__ import annotations

import operator

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from etnpu.backends.arm._passes.ops.registry import Profile, rule, unfixable
from etnpu.backends.transforms.ops.frames import shape_around, with_batch
from etnpu.backends.transforms.rewrite.rule import Need, Stage, cpu, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, per_dim, shape_of
from etnpu.exir.graph.reasons import Cause

aten = torch.ops.aten

_SPATIAL_DIMS = {
    **dict.fromkeys([aten.conv1d], 1),
    **dict.fromkeys([aten.conv2d, aten.conv_transpose2d, aten.avg_pool2d], 2),
    **dict.fromkeys([aten.adaptive_avg_pool2d, aten._adaptive_avg_pool2d], 2),
    aten.conv3d: 3,
}


@rule(
    *_SPATIAL_DIMS,
    when=lambda op: op.rank == _SPATIAL_DIMS[op.aten.overloadpacket] + 1,
    needs=[static_shapes],
    at=Stage.ANNOTATION | Stage.EDGE,
    otherwise=cpu("stock's passes need a batch dim", Cause.SHAPE),
    why=STOCK_BUG.exception,
    samples=[
        sample(lambda x: (F.adaptive_avg_pool2d(x, 3), F.avg_pool2d(x, 2)), (2, 4, 4), modes="tosa-fp tosa-int"),
        sample(lambda conv, x: conv(x), (2, 4, 4), layer=lambda: nn.ConvTranspose2d(2, 3, 2), modes="tosa-int"),
    ],
)
def without_a_batch(op: Op, build: Builder) -> Node:
    """Stock's passes abort on an input with no batch dim. It gets one."""
    return with_batch(op, build)


def _with_zeros_between(build: Builder, x: Node, dim: int, factor: int, size: int) -> Node:
    """Each slice along `dim` is followed by `factor - 1` of zeros, and the first `size` are kept."""
    shape = shape_of(x)
    if factor == 1:
        return x
    rows = build.reshape(x, shape_around(shape, dim))
    spread = build(aten.pad.default, rows, [0, (factor - 1) * shape_of(rows)[-1]])
    return build.cut(build.reshape(spread, [*shape[:dim], shape[dim] * factor, *shape[dim + 1 :]]), dim, 0, size)


@rule(
    aten.conv_transpose2d,
    when=lambda op: per_dim(op["stride"], 2) not in ([1, 1], [2, 2]),
    needs=[static_shapes, Need("no dilation", lambda op: per_dim(op["dilation"], 2) == [1, 1])],
    at=Stage.ANNOTATION,
    on=Profile.U55,
    why=MISSING_FORM.refusal,
    samples=[
        sample(operator.call, (1, 4, 5, 3), layer=lambda: nn.ConvTranspose2d(4, 2, 5, (3, 2), 1, (2, 1)), modes="u55"),
        sample(operator.call, (2, 3, 3, 4), layer=lambda: nn.ConvTranspose2d(3, 4, 4, 4, 0, (3, 0)), modes="u55"),
    ],
)
def strided_transposed_conv(op: Op, build: Builder) -> Node:
    """The NPU has strides of 1 and 2 only. Zeros between the pixels make up the rest, and are multiplied too."""
    strides, extras = per_dim(op["stride"], 2), per_dim(op["output_padding"], 2)
    kept = 1 if any(stride % 2 for stride in strides) else 2
    x = build(aten.permute.default, op["input"], [0, 2, 3, 1])  # The NPU's own order, in which these are views.
    for dim, stride, extra in zip((1, 2), strides, extras):
        factor = stride // kept
        x = _with_zeros_between(build, x, dim, factor, (shape_of(x)[dim] - 1) * factor + 1 + extra // kept)
    x = build(aten.contiguous.default, build(aten.permute.default, x, [0, 3, 1, 2]))
    return build.again(input=x, stride=[kept, kept], output_padding=[extra % kept for extra in extras])


def _read_sizes(op: Op) -> list[int]:
    """How far the last window reaches into each spatial dim."""
    kernel, padding, dilation = (per_dim(op.get(name, 1), 2) for name in ("kernel_size", "padding", "dilation"))
    dims = zip(op.shape[-2:], per_dim(op["stride"] or kernel, 2), kernel, padding, dilation)
    return [(count - 1) * step + (size - 1) * gap + 1 - pad for count, step, size, pad, gap in dims]


def _leaves_rows(op: Op) -> bool:
    return op["ceil_mode"] and any(read < size for read, size in zip(_read_sizes(op), op.source.shape[-2:]))


@rule(
    aten.avg_pool2d,
    aten.max_pool2d,
    aten.max_pool2d_with_indices,
    when=_leaves_rows,
    needs=[static_shapes],
    at=Stage.EDGE,
    why=STOCK_BUG.crash,
    samples=[
        sample(
            lambda x: (F.avg_pool2d(x, 1, 2, ceil_mode=True), F.max_pool2d(x, 2, 3, ceil_mode=True)),
            (1, 2, 6, 4),
            modes="tosa-fp tosa-int",
        )
    ],
)
def pool_that_leaves_rows(op: Op, build: Builder) -> Node | None:
    """With `ceil_mode`, rows that no window reaches become a negative pad. They are cut off."""
    if op.is_(aten.max_pool2d_with_indices) and op.uses(1):
        return None
    x = op["self"]
    with build.encoded(op.source.encoding):
        for dim, read in enumerate(_read_sizes(op), op.rank - 2):
            x = build.cut(x, dim, 0, min(read, shape_of(x)[dim]))
    return build.update(self=x)


@unfixable(
    aten.upsample_bilinear2d.vec,
    otherwise=cpu("stock samples at the ratio of the sizes, which is not the scale factor"),
    why=STOCK_BUG.wrong_values,
    samples=[
        sample(
            lambda x: F.interpolate(x, scale_factor=0.6, mode="bilinear").abs(),
            (1, 2, 4, 4),
            modes="tosa-fp",
            whole=False,
        )
    ],
)
def resize_to_a_rounded_size(op: Op) -> bool:
    """Where a size times its scale factor is not whole, stock samples at other points than PyTorch."""
    scaled = zip(op.source.shape[-2:], op["scale_factors"] or ())
    return not op["align_corners"] and any(isinstance(size, int) and size * factor % 1 for size, factor in scaled)


def _short_lists(op: Op) -> list[str]:
    return [
        name for name in ("kernel_size", "stride", "padding") if not isinstance(op[name], int) and len(op[name]) == 1
    ]


@rule(
    aten.avg_pool2d,
    when=_short_lists,
    why=STOCK_BUG.exception,
    samples=[sample(lambda x: F.avg_pool2d(x, (2,), (2,)), (1, 2, 4, 4), modes="tosa-int")],
)
def window_of_one_number(op: Op, build: Builder) -> Node:
    """The quantizer aborts on a list of one number that stands for both dims. It is spelled out."""
    return build.update(**{name: per_dim(op[name], 2) for name in _short_lists(op)})
