"""Max pools of any windows, one dim at a time: each window's elements are looked up side by side, and reduced."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etnpu.backends.transforms.ops.frames import around
from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import static_shapes
from etnpu.backends.transforms.rewrite.samples import distinct, integers, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.op import Op, per_dim
from etnpu.exir.passes.cpu_pooling import adaptive_windows

aten = torch.ops.aten


def _pooled_dims(op: Op) -> int:
    return int(op.name.partition("pool")[2][0])


def _maxima(x: Tensor, windows: list[list[range]]) -> tuple[Tensor, Tensor]:
    """The last dim goes first, so that of equal values the earliest wins, as in eager."""
    shape, stride, places = list(x.shape), 1, None
    for dim, spans in reversed(list(enumerate(windows, x.dim() - len(windows)))):
        framed, width = around(x, dim), max(map(len, spans))
        table = torch.tensor([span[min(at, len(span) - 1)] for span in spans for at in range(width)])
        whole = framed if table.tolist() == list(range(shape[dim])) else framed.index_select(1, table)
        spread = whole.reshape(-1, width, framed.shape[2])
        shape[dim], framing = len(spans), (len(framed), len(spans), -1)
        chosen = spread.argmax(1).reshape(framing) * spans[0].step + table[::width].view(1, -1, 1)
        found = chosen if places is None else around(places, dim).gather(1, chosen) + chosen * stride
        x, places, stride = spread.amax(1).reshape(shape), found.reshape(shape), stride * framed.shape[1]
    return x, places  # type: ignore[return-value]


def _is_plain_adaptive(op: Op) -> bool:
    is_even = not any(old % new for old, new in zip(op.source.shape[-2:], op.shape[-2:]))
    return op.is_(aten.adaptive_max_pool2d) and op.rank == 4 and is_even and not op.uses(1)


@rule(
    *(aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d),
    when=lambda op: not _is_plain_adaptive(op),
    needs=[static_shapes],
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x: (*F.adaptive_max_pool2d(x, (2, 3), True), F.adaptive_max_pool3d(x, 2)), distinct(1, 3, 5, 7)),
        sample(lambda x: F.adaptive_max_pool1d(x, 3), (2, 7), modes="8a8w"),
    ],
)
@formula
def adaptive_max_pool(x: Tensor, op: Op) -> tuple[Tensor, Tensor]:
    """With indices, uneven windows, or in 1-d or 3-d, it is a lookup and a maximum for each dim."""
    sizes = list(zip(x.shape, op.shape))[-_pooled_dims(op) :]
    return _maxima(x, [[range(start, start + n) for start, n in adaptive_windows(*each)] for each in sizes])


def _is_special(op: Op) -> bool:
    has_indices = op.name.endswith("indices") and op.uses(1)
    return has_indices or set(per_dim(op["dilation"], 3)) != {1} or not op.dtype.is_floating_point


@rule(
    *(aten.max_pool1d, aten.max_pool2d, aten.max_pool3d),
    *(aten.max_pool1d_with_indices, aten.max_pool2d_with_indices, aten.max_pool3d_with_indices),
    when=lambda op: _is_special(op) or op.is_(aten.max_pool1d_with_indices, aten.max_pool3d_with_indices),
    needs=[static_shapes],
    why=MISSING_FORM.refusal,
    samples=[
        sample(
            lambda x: (*F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), F.max_pool2d(x, 2, 1, 1, 2)),
            distinct(1, 2, 5, 6),
        ),
        sample(lambda i: F.max_pool3d(i, 2, return_indices=True), integers(1, 2, 4, 4, low=0, high=3), modes="fp16"),
    ],
)
@formula
def max_pool_by_lookups(x: Tensor, op: Op, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> Any:
    """With indices or dilation, or of integers, it is a lookup and a maximum for each dim."""
    dims, windows = _pooled_dims(op), []
    options = (per_dim(each, dims) for each in (kernel_size, stride or kernel_size, padding, dilation))
    for size, count, kernel, step, pad, gap in zip(x.shape[-dims:], op.shape[-dims:], *options):
        starts = range(-pad, count * step - pad, step)
        windows.append([range(max(at, at % gap), min(at + kernel * gap, size), gap) for at in starts])
    if not all(span for spans in windows for span in spans):
        return None  # A window holds nothing but padding.
    values, places = _maxima(x, windows)
    return (values, places) if op.name.endswith("indices") else values


@rule(
    aten.max_unpool2d,
    aten.max_unpool3d,
    needs=[static_shapes],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), (2, 2)), distinct(1, 2, 4, 6))],
)
@formula
def max_unpool(x: Tensor, indices: Tensor, output_size: list[int]) -> Tensor:
    """A scatter into zeros."""
    planes = math.prod(x.shape[: -len(output_size)])
    return x.new_zeros(planes, math.prod(output_size)).scatter(1, indices.reshape(planes, -1), x.reshape(planes, -1))
