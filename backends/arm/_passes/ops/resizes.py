"""Resizes."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from etnpu.backends.arm._passes.ops.registry import rule, unfixable
from etnpu.backends.arm.utils.target import Profile
from etnpu.backends.transforms.ops.resampling import has_small_matrices, resampled
from etnpu.backends.transforms.rewrite.rule import Stage, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.op import Op

aten = torch.ops.aten
_U55_FACTORS = 2, 4, 8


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


def _resized(x: Tensor, op: Op) -> Tensor:
    sizes = list(enumerate(zip(x.shape, op.shape)))
    factors = op["scale_factors"] or ()
    if "nearest" not in op.name or any(new % old for _, (old, new) in sizes) or any(each % 1 for each in factors):
        return resampled(x, op)
    x = x.movedim(1, -1)  # The NPU's own order, in which a pixel is copied whole.
    for dim, (old, new) in sizes[:1:-1]:
        if new > old:
            copies = torch.cat([x.reshape(math.prod(x.shape[:dim]), -1)] * (new // old), 1)
            x = copies.reshape(*x.shape[: dim - 1], new, *x.shape[dim:])
    return x.movedim(-1, 1).contiguous()


def _is_beyond_tosa(op: Op) -> bool:
    if not op.is_(aten.upsample_nearest2d, aten.upsample_bilinear2d):
        return True
    sizes = list(zip(op.source.shape[2:], op.shape[2:]))
    is_whole = not any(new % old for old, new in sizes) and not any(each % 1 for each in op["scale_factors"] or ())
    return not is_whole or bool(op.get("align_corners")) or any(new // old & (new // old - 1) for old, new in sizes)


@rule(
    *(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec),
    *(aten._upsample_nearest_exact1d.vec, aten._upsample_nearest_exact2d.vec, aten._upsample_nearest_exact3d.vec),
    *(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec),
    when=_is_beyond_tosa,
    needs=[static_shapes, floats, has_small_matrices],
    at=Stage.ANNOTATION,
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x: [F.interpolate(x, 14, mode=mode) for mode in ("nearest", "linear")], (1, 3, 7), modes="u85"),
        sample(lambda x: F.interpolate(x, scale_factor=0.6, mode="bilinear"), (1, 2, 6, 7), modes="u85"),
    ],
)
@formula
def resize_of_any_scale(x: Tensor, op: Op) -> Tensor:
    """The NPU enlarges images by powers of two. Any other resize is copies of pixels, or a product for each dim."""
    return _resized(x, op)


@rule(
    *(aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec),
    when=lambda op: (
        "bilinear" in op.name
        or not any([1, op.shape[1], *(n * by for n in op.source.shape[2:])] == op.shape for by in _U55_FACTORS)
    ),
    needs=[static_shapes, floats, has_small_matrices],
    at=Stage.ANNOTATION,
    on=Profile.U55,
    why=MISSING_FORM.refusal,
    samples=[
        sample(
            lambda x: (F.interpolate(x, scale_factor=2, mode="bilinear"), F.interpolate(x, scale_factor=(1, 2))),
            (1, 2, 5, 4),
            modes="u55",
        )
    ],
)
@formula
def resize_without_a_unit(x: Tensor, op: Op) -> Tensor:
    """This NPU only repeats one image's pixels 2, 4 or 8 times. Other resizes are copies or products here too."""
    return _resized(x, op)
