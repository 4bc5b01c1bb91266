"""Pads that crop or wrap around."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch.fx import Node

from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op

aten = torch.ops.aten


def padded_sides(op: Op) -> list[tuple[int, int, int]]:
    """Each padded dim, with the amounts at its start and at its end."""
    return list(zip(reversed(range(op.rank)), op["pad"][::2], op["pad"][1::2]))


@rule(
    aten.pad,
    aten.constant_pad_nd,
    when=lambda op: op.get("mode", "constant") == "constant" and min(op["pad"], default=0) < 0,
    needs=[static_shapes],
    why=MISSING_FORM.wrong_values,
    samples=[sample(lambda x: (F.pad(x, (-1, 2, 0, -2), value=2.0), F.pad(x, (0, -1))), (1, 2, 5, 6))],
)
def negative_pad(op: Op, build: Builder) -> Node:
    """Negative amounts become slices."""
    result = op["self"]
    for dim, low, high in padded_sides(op):
        result = build.cut(result, dim, max(-low, 0), op.source.shape[dim] + min(high, 0))
    if max(op["pad"]) <= 0:
        return build(aten.clone.default, result)
    return build(aten.pad.default, result, [max(n, 0) for n in op["pad"]], "constant", op["value"])


@rule(
    aten.pad,
    when=lambda op: op["mode"] == "circular" and min(op["pad"]) >= 0 and any(op["pad"]),
    needs=[static_shapes, floats],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: F.pad(x, (1, 2, 0, 1), "circular"), (1, 2, 5, 6))],
)
def circular_pad(op: Op, build: Builder) -> Node:
    """Slices, joined."""
    result = op["self"]
    for dim, low, high in padded_sides(op):
        size = op.source.shape[dim]
        spans = (size - low, size), (0, size), (0, high)
        parts = [build.cut(result, dim, start, end) for start, end in spans if end > start]
        result = build(aten.cat.default, parts, dim) if len(parts) > 1 else result
    return result
