"""Resizes and adaptive pools, one dim at a time.

Which elements an op reads, and with what weights, is found by running PyTorch's op on positions. So its rounding
rules are not repeated here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from etnpu.backends.transforms.ops.frames import from_rows, rows
from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import Need, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.op import Op

aten = torch.ops.aten

LONGEST_RESAMPLED = 2048  # The length up to which a dim is resized by a matrix product.


def resized_dims(op: Op) -> int:
    return int(op.name.removesuffix("_aa")[-2])  # as in upsample_nearest2d


def along(op: Op, dim: int) -> Callable[[Tensor], Tensor]:
    """What `op` does to `dim`, counted from the end, as a function of rows."""
    rank = resized_dims(op)

    def only(value: Any, others: Any) -> list[Any]:
        return [value if i == dim + rank else others for i in range(rank)]

    def resized(lines: Tensor) -> Tensor:
        # The other dims get two elements: torch's antialiasing kernel misreads a width of one.
        spread = lines.view(len(lines), 1, *only(-1, 1)).expand(-1, -1, *only(-1, 2)).contiguous()
        return op.aten(spread, **options)[(slice(None), 0, *only(slice(None), 0))]

    options = {name: value for name, value in op.arguments.items() if not isinstance(value, Node)}
    if options.get("scale_factors"):
        options["scale_factors"] = only(op["scale_factors"][dim], 1.0)
    else:
        options["output_size"] = only(op.shape[dim], 2)
    return resized


def _is_mean(op: Op, old: int, new: int) -> bool:
    return "pool" in op.name and not old % new


def _has_small_matrices(op: Op) -> bool:
    sizes = list(zip(op.source.shape, op.shape))[-resized_dims(op) :]
    return all(max(old, new) <= LONGEST_RESAMPLED or _is_mean(op, old, new) for old, new in sizes)


has_small_matrices = Need(f"even windows, or dims of up to {LONGEST_RESAMPLED:,}", _has_small_matrices)


def resampled(x: Tensor, op: Op) -> Tensor:
    for dim in range(-resized_dims(op), 0):
        old, new = x.shape[dim], op.shape[dim]
        if _is_mean(op, old, new):
            after = x.shape[dim:][1:]
            if old != new:
                x = x.reshape(-1, old // new, math.prod(after)).mean(1).reshape(*x.shape[:dim], new, *after)
        elif not torch.equal(matrix := along(op, dim)(torch.eye(old)), torch.eye(old)):
            x = from_rows(rows(x, dim) @ matrix.to(x.dtype), x, dim)
    return x


@rule(
    *(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool3d, aten.upsample_trilinear3d.vec),
    needs=[static_shapes, floats, has_small_matrices],
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x: (F.adaptive_avg_pool3d(x, (3, None, 2)), F.adaptive_avg_pool1d(x[0, 0], 1)), (2, 5, 3, 4)),
        sample(lambda x: F.interpolate(x, scale_factor=1.7, mode="trilinear"), (1, 2, 3, 4, 2), tolerance=0.02),
    ],
)
@formula
def resized_dim_by_dim(x: Tensor, op: Op) -> Tensor:
    """In 1-d and 3-d, each dim is a mean over even windows, or else a matrix product."""
    return resampled(x, op)
