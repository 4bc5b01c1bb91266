"""Pools."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from etnpu.backends.arm._passes.ops.registry import rule
from etnpu.backends.arm.utils.target import Profile
from etnpu.backends.transforms.ops.frames import reshaped, shape_around
from etnpu.backends.transforms.ops.pool_windows import (
    UNIT_WINDOW,
    is_padded,
    pooled_sizes,
    window_of,
)
from etnpu.backends.transforms.ops.resampling import has_small_matrices, resampled
from etnpu.backends.transforms.rewrite.rule import Need, Stage, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, per_dim, shape_of
from etnpu.exir.passes.cpu_pooling import adaptive_windows

aten = torch.ops.aten
_LONGEST_STRIDE = 3  # on Ethos-U55
_MOST_UNEVEN_WINDOWS = 32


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


def _lines(x: Tensor, dim: int, pool: Callable[..., Tensor], **window: int) -> Tensor:
    """A 2-d pool along one dim. An image keeps its dims, so that its layout need not change."""
    shape, dim = list(x.shape), dim % x.dim()
    before, size, after = shape_around(shape, dim)
    is_last = dim == x.dim() - 1
    frame = [1, before, size, after]
    if is_last:
        frame = [1, math.prod(shape[:-2]), *shape[-2:]] if x.dim() > 3 else [1, before, 1, size]
    pairs = {name: (UNIT_WINDOW[name], n)[:: 1 if is_last else -1] for name, n in window.items()}
    return pool(x.reshape(frame), **pairs).reshape(*shape[:dim], -1, *shape[dim + 1 :])


@rule(
    *(aten.max_pool1d, aten.max_pool3d, aten.avg_pool1d, aten.avg_pool3d),
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x: (F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 2, 1)), (2, 3, 9), modes="u55"),
        sample(lambda x: (F.max_pool3d(x, 2), F.avg_pool3d(x, (1, 3, 2), 2)), (1, 2, 4, 5, 6), modes="tosa-int"),
    ],
)
@formula
def pool_along_each_dim(x: Tensor, op: Op) -> Tensor:
    """TOSA pools only images. A pool in 1-d or 3-d is a 2-d pool along each of its dims in turn."""
    flags = {name: op[name] for name in ("ceil_mode", "count_include_pad") if name in op}
    flags |= {"divisor_override": 1} if op.get("divisor_override") else {}
    pool = functools.partial(aten.max_pool2d if "max" in op.name else aten.avg_pool2d, **flags)
    windows = {name: window_of(op, name) for name in UNIT_WINDOW if name in op}
    for dim in range(-len(pooled_sizes(op)), 0):
        window = {name: sizes[dim] for name, sizes in windows.items()}
        x = x if window.items() <= UNIT_WINDOW.items() else _lines(x, dim, pool, **window)
    return x / op["divisor_override"] if op.get("divisor_override") else x


def _is_even(op: Op) -> bool:
    return not any(old % new for old, new in zip(op.source.shape[::-1], op.shape[::-1]))


@rule(
    *(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d),
    *(aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d),
    when=lambda op: not op.uses(1) if "max" in op.name else op.is_(aten.adaptive_avg_pool1d) or op.shape[-2:] != [1, 1],
    needs=[static_shapes, floats, has_small_matrices],
    at=Stage.ANNOTATION,
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x: (F.adaptive_max_pool2d(x, (3, 2)), F.adaptive_avg_pool2d(x, 2)), (1, 3, 8, 8), modes="u55"),
        sample(lambda x: (F.adaptive_max_pool1d(x, 1), F.adaptive_avg_pool1d(x, 3)), (1, 3, 8), modes="u55"),
    ],
)
@formula
def adaptive_pool(x: Tensor, op: Op) -> Any:
    """Stock lacks the maximum, and averages each window by itself. Even windows become a plain pool."""
    pool, dims = aten.max_pool2d if "max" in op.name else aten.avg_pool2d, range(-len(pooled_sizes(op)), 0)
    if "avg" in op.name and not _is_even(op):
        return resampled(x, op)
    if len(dims) == 2 and _is_even(op):
        x, dims = pool(x, *[[x.shape[dim] // op.shape[dim] for dim in dims]] * 2), range(0)
    for dim in dims:
        old, new = x.shape[dim], op.shape[dim]
        if not old % new:
            x = x if old == new else _lines(x, dim, pool, kernel_size=old // new, stride=old // new)
        elif new > _MOST_UNEVEN_WINDOWS:
            return None
        else:
            x = torch.cat([x.narrow(dim, *each).amax(dim, True) for each in adaptive_windows(old, new)], dim)
    return (x, None) if "max" in op.name else x


@rule(
    *(aten.avg_pool2d, aten.max_pool2d),
    when=lambda op: op.rank == 3 or op.shape[0] > 1,
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    on=Profile.U55,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: F.avg_pool2d(x, 2), (3, 2, 4, 4), modes="u55")],
)
def pool_of_a_batch(op: Op, build: Builder) -> Node:
    """The NPU averages one image only. The batch joins the channels."""
    return reshaped(op, build, self=[1, math.prod(op.shape[:-2]), *op.source.shape[-2:]])


def _has_idle_stride(op: Op) -> bool:
    is_single = (count == 1 and step > _LONGEST_STRIDE for count, step in zip(op.shape[-2:], window_of(op, "stride")))
    return any(is_single) and not is_padded(op)


@rule(
    *(aten.avg_pool2d, aten.max_pool2d),
    when=_has_idle_stride,
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    on=Profile.U55,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: (F.avg_pool2d(x, (9, 5)), F.avg_pool2d(x, (8, 2))), (1, 2, 9, 5), modes="u55")],
)
def pool_of_one_window(op: Op, build: Builder) -> Node:
    """The NPU has strides of up to 3. Along a dim with one window, the stride becomes 1."""
    x, stride = op["self"], window_of(op, "stride")
    for dim, read in enumerate(_read_sizes(op), -2):
        if op.shape[dim] == 1:
            x, stride[dim] = build.cut(x, op.rank + dim, 0, read), 1
    return build.update(self=x, stride=stride)


@rule(
    *(aten.avg_pool2d, aten.max_pool2d),
    when=lambda op: max(window_of(op, "stride")) > _LONGEST_STRIDE,
    needs=[static_shapes, floats, Need("no dilation", lambda op: per_dim(op.get("dilation", 1), 2) == [1, 1])],
    at=Stage.ANNOTATION,
    on=Profile.U55,
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x: (F.max_pool2d(x, 5, 4, 2), F.max_pool2d(x, (7, 2), (5, 2))), (1, 3, 12, 13), modes="u55"),
        sample(lambda x: (F.avg_pool2d(x, 4), F.avg_pool2d(x, 7, 5, 2)), (1, 3, 12, 13), modes="u55"),
    ],
)
@formula
def pool_with_a_long_stride(x: Tensor, op: Op, **others: Any) -> Tensor | None:
    """With several windows, it pools at a stride that the NPU has, and the windows between are skipped."""
    wanted = window_of(op, "stride")
    stride = [max(n for n in range(1, _LONGEST_STRIDE + 1) if not each % n) for each in wanted]
    x = op.aten(x, **{**others, "stride": stride})
    for dim, step in enumerate((a // b for a, b in zip(wanted, stride)), -2):
        x = x if step == 1 else aten.slice(x, x.dim() + dim, 0, (op.shape[dim] - 1) * step + 1, step)
    return x if list(x.shape) == op.shape else None
