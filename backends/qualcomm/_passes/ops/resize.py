"""Resizing, in the forms where HTP's own ops differ from PyTorch's or are missing."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.builders import qnn_constants as qnn_ops
from torch import Tensor
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.average_pools import NARROWEST_WRONG_WINDOW
from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule, unfixable
from etnpu.backends.qualcomm.builders.op_sequence import OpSequence
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.ops.resampling import LONGEST_RESAMPLED, along, resized_dims
from etnpu.backends.transforms.rewrite.rule import Need, Stage, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, is_static

aten = torch.ops.aten

_CUBIC, _PYTORCH_HALF_PIXEL, _ALIGN_CORNERS = 2, 1, 2  # Modes of QNN's Resize.
_PYTORCH_CUBIC_COEFFICIENT = -0.75
_SAMPLES_ELSEWHERE = cpu("QNN samples other positions at this scale: give an exact factor or a size")
_as_interpolate_calls_it = Need("a call by `F.interpolate`", lambda op: "scale_factors" in op)


_short_dims = Need(
    f"resized dims of up to {LONGEST_RESAMPLED:,}",
    lambda op: max(size for each in (op, op.source) for size in each.shape[-resized_dims(op) :]) <= LONGEST_RESAMPLED,
)


def _samples_elsewhere(op: Op) -> bool:
    """QNN takes the scale from the sizes. torch takes the given factor, although it rounds the result's size."""
    before, after = op.source.shape[2:], op.shape[2:]
    if "align_corners" not in op and any(new % old for old, new in zip(before, after)):
        return True  # HTP samples at pixel centres and PyTorch at their corners.
    factors = op.get("scale_factors") or (op.get("scales_h"), op.get("scales_w"))
    inexact = (factor and not math.isclose(old * factor, new) for old, new, factor in zip(before, after, factors))
    return not op.get("align_corners") and any(inexact)


@rule(
    *(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d),
    *(aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d),
    when=lambda op: not op.is_(aten.upsample_nearest2d) or _samples_elsewhere(op),
    needs=[static_shapes, floats, _as_interpolate_calls_it],
    otherwise=_SAMPLES_ELSEWHERE,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: (F.interpolate(x, (9, 4)), F.interpolate(x, scale_factor=1.7)), (1, 2, 5, 7))],
)
def nearest(op: Op, build: Builder) -> Node:
    """HTP samples other pixels unless the scale is whole, and has only 2-d. It becomes a Gather for each dim."""
    result = op.source.node
    for dim in range(-resized_dims(op), 0):
        picks = along(op, dim)(torch.arange(op.source.shape[dim]).float()[None])[0].int()
        result = build(aten.index_select.default, result, op.rank + dim, build.constant(picks))
    return result


def _resample(op: Op, build: Builder) -> Node:
    """Any resizing that is linear and treats each of the last one or two dims alone is a matrix product for each."""

    def matrix(dim: int) -> Tensor:
        weights = along(op, dim)(torch.eye(op.source.shape[dim])).to(op.dtype)
        return weights.view(*[1] * (op.rank - 2), *weights.shape)

    result = build(aten.matmul.default, op.source.node, build.constant(matrix(-1)))
    if resized_dims(op) == 1:
        return result
    return build(aten.matmul.default, build.constant(matrix(-2).mT.contiguous()), result)


@rule(
    *(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_bicubic2d),
    *(aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa),
    when=lambda op: not op.is_(aten.upsample_bilinear2d, aten.upsample_bicubic2d) or _samples_elsewhere(op),
    needs=[static_shapes, floats, _as_interpolate_calls_it, _short_dims],
    otherwise=_SAMPLES_ELSEWHERE,
    why=MISSING_FORM.wrong_values,
    samples=[
        sample(lambda x: F.interpolate(x, scale_factor=0.6, mode="bilinear"), (1, 2, 6, 7)),
        sample(lambda x: F.interpolate(x, (3, 4), mode="bicubic", antialias=True), (1, 2, 6, 7), modes="fp16"),
    ],
)
def interpolation(op: Op, build: Builder) -> Node:
    """HTP lacks 1-d and antialiasing, and ignores a factor that gives a fractional size. It becomes matrix products."""
    return _resample(op, build)


@rule(
    aten.adaptive_avg_pool1d,
    aten.adaptive_avg_pool2d,
    when=lambda op: any(op.source.shape[dim] % op.shape[dim] for dim in range(-resized_dims(op), 0)),
    needs=[static_shapes, floats, _short_dims],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: (F.adaptive_avg_pool2d(x, 4), F.adaptive_avg_pool1d(x[0], 3)), (1, 2, 6, 7))],
)
def uneven_adaptive_pool(op: Op, build: Builder) -> Node:
    """Windows of several sizes become a matrix product for each dim."""
    return _resample(op, build)


def _has_wide_windows(op: Op) -> bool:
    if not (op.is_float and is_static(op.source.value)) or op.shape[-2:] == [1, 1]:
        return False
    return op.source.shape[-1] >= op.shape[-1] * NARROWEST_WRONG_WINDOW


@rule(
    aten.adaptive_avg_pool2d,
    when=_has_wide_windows,
    needs=[static_shapes, floats, _short_dims],
    at=Stage.EXPORT,
    otherwise=cpu("HTP's fp16 average pool is wrong with a window this wide"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: F.adaptive_avg_pool2d(x, 2), (1, 32, 18, 18), modes="fp16")],
)
def wide_adaptive_pool(op: Op, build: Builder) -> Node:
    """Several windows that are 7 or more wide can be wrong in fp16. They become a matrix product for each dim."""
    return _resample(op, build)


def _is_16_bit_at_even_factor(op: Op) -> bool:
    sizes = zip(op.source.shape[2:], op.shape[2:])
    return bool(op.encoding and op.encoding.bits > 8) and not any(new % (2 * old) for old, new in sizes)


def _bicubic(x: Tensor) -> list[Tensor]:
    forms = (2, True), (2, False), (4, True)
    return [F.interpolate(x, scale_factor=by, mode="bicubic", align_corners=align) for by, align in forms]


_WRONG_BICUBIC = cpu("HTP's 16-bit bicubic resize is wrong at even factors")


@rule(
    aten.upsample_bicubic2d.vec,
    when=_is_16_bit_at_even_factor,
    at=Stage.BUILD,
    on=Trait.FP16,
    otherwise=_WRONG_BICUBIC,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(_bicubic, (1, 2, 4, 4), modes="16a8w")],
)
def bicubic_in_float(op: Op, qnn: OpSequence) -> Any:
    """In 16 bits, by a factor such as 2 or 4, HTP returns one value for most elements. It is computed in fp16."""
    resized = qnn.step(
        qnn_ops.OpResize,
        qnn.dequantized(op.source.node),
        exclude_outside=False,
        transformation_mode=_ALIGN_CORNERS if op["align_corners"] else _PYTORCH_HALF_PIXEL,
        interpolation_mode=_CUBIC,
        cubic_coeff=_PYTORCH_CUBIC_COEFFICIENT,
    )
    return qnn.quantized(resized)


@unfixable(
    aten.upsample_bicubic2d.vec,
    on=Trait.NO_FP16,
    otherwise=_WRONG_BICUBIC,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(_bicubic, (1, 2, 4, 4), modes="16a8w", socs="SM7675", whole=False)],
)
def bicubic_without_float(op: Op) -> bool:
    """A 16-bit bicubic resize by an even factor is wrong, and this SoC has no fp16 to compute it in."""
    return _is_16_bit_at_even_factor(op)
