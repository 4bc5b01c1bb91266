"""Ops that only choose elements, as comparisons, expansions and lookups along one dim."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch.fx import Node

from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.builder import Builder
from etnpu.backends.transforms.rewrite.op import Op
from etnpu.backends.transforms.rewrite.rule import Need, as_usual, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import positions, sample

aten = torch.ops.aten


@rule(
    aten.one_hot,
    needs=[Need("`num_classes`", lambda op: isinstance(op["num_classes"], int) and op["num_classes"] > 0)],
    otherwise=as_usual(),
    samples=[sample(lambda i: F.one_hot(i, 6), positions(2, 3, below=6), modes="fp16")],
)
def one_hot(op: Op, build: Builder) -> Node:
    """A comparison with each class."""
    classes = build.constant(torch.arange(op["num_classes"]))
    return build.cast(build(aten.eq.Tensor, build(aten.unsqueeze.default, op["self"], -1), classes), torch.int64)


@rule(
    aten.repeat_interleave,
    when=lambda op: isinstance(op.get("repeats"), int) and op["repeats"] != 1 and op.source.rank,
    needs=[static_shapes, floats],
    otherwise=as_usual(),
    samples=[sample(lambda x: (x.repeat_interleave(2, 1), x.repeat_interleave(3)), (1, 2, 3, 4))],
)
def repeat_interleave(op: Op, build: Builder) -> Node:
    """By a number, it is an expansion in three dims."""
    before = op.source.shape
    rows = math.prod(before if op["dim"] is None else before[: op["dim"] % len(before) + 1])
    folded = build.reshape(op["self"], [rows, 1, math.prod(before) // rows])
    spread = build(aten.expand.default, folded, [-1, op["repeats"], -1])
    return build(aten.reshape.default, build(aten.clone.default, spread), op.shape)
