"""Ops that only choose elements, as comparisons, expansions and lookups along one dim."""

from __future__ import annotations

import math
import operator

import torch
import torch.nn.functional as F
from torch.fx import Node

from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import Need, Stage, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import positions, sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, dtype_of

aten = torch.ops.aten


def holds_positions(index: Node) -> bool:
    return dtype_of(index) not in (torch.bool, torch.uint8)


def indices_by_dim(op: Op) -> dict[int, Node]:
    return {dim: index for dim, index in enumerate(op["indices"]) if index is not None}


def from_start(build: Builder, index: Node, size: int) -> Node:
    return build(aten.where.self, build(aten.lt.Tensor, index, 0), build(aten.add.Tensor, index, size), index)


def may_be_negative(op: Op, index: Node) -> bool:
    maker = Op(index, op.stored)
    is_order = index.target is operator.getitem and index.args[1] == 1 and maker.source.is_(aten.topk, aten.sort)
    if is_order or maker.is_(aten.argmax, aten.argmin, aten.argsort):
        return False
    stored = maker.constant
    return holds_positions(index) and (stored is None or bool((stored < 0).any()))


def with_positions_from_start(op: Op, build: Builder) -> Node:
    pairs = zip(op["indices"], op.source.shape)
    return build.update(indices=[from_start(build, i, n) if i and may_be_negative(op, i) else i for i, n in pairs])


@rule(
    aten.one_hot,
    needs=[Need("`num_classes`", lambda op: isinstance(op["num_classes"], int) and op["num_classes"] > 0)],
    why=MISSING_FORM.refusal,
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
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: (x.repeat_interleave(2, 1), x.repeat_interleave(3)), (1, 2, 3, 4))],
)
def repeat_interleave(op: Op, build: Builder) -> Node:
    """By a number, it is an expansion in three dims."""
    before = op.source.shape
    rows = math.prod(before if op["dim"] is None else before[: op["dim"] % len(before) + 1])
    folded = build.reshape(op["self"], [rows, 1, math.prod(before) // rows])
    spread = build(aten.expand.default, folded, [-1, op["repeats"], -1])
    return build(aten.reshape.default, build(aten.clone.default, spread), op.shape)


@rule(
    torch.ops.prims.copy_strided,
    at=Stage.EDGE,
    why=STOCK_BUG.refusal,
    samples=[sample(lambda x: torch.ops.prims.copy_strided(x + 1, [1, 3]) * 2, (3, 4), modes="fp16")],
)
def restored_strides(op: Op, build: Builder) -> Node:
    """torch's decompositions restore a transposed operand's strides with an op that has no kernel. It is dropped."""
    return op["a"]
