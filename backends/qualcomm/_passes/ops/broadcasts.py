"""Arithmetic beside a view or a tile, which HTP's optimizer moves across it wrongly."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule
from etnpu.backends.transforms.ops.frames import rerun, reshaped
from etnpu.backends.transforms.rewrite.rule import Stage, static_shapes
from etnpu.backends.transforms.rewrite.samples import integers, sample
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op, is_tensor, shape_of

aten = torch.ops.aten


def _untiled(operand: Any) -> Any:
    while is_op(operand, Kind.EXPAND | Kind.REPEAT):
        operand = operand.args[0]
    return operand


def _is_tile_of_a_smaller_result(op: Op) -> bool:
    shapes = [shape_of(_untiled(node))[::-1] for node in op.node.all_input_nodes]
    sizes = [set(each) - {1} for each in itertools.zip_longest(*shapes, fillvalue=1)]
    return all(len(each) < 2 for each in sizes) and math.prod(itertools.chain(*sizes)) < op.value.numel()


@rule(
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor),
    when=_is_tile_of_a_smaller_result,
    at=Stage.LAID_OUT,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda x, y: (x.expand(18, 2) + y, x.expand(18, 2) * y, y.amax() - x.repeat(1, 2)),
            *((18, 1), (18, 1)),
            modes="8a8w 16a8w fp16",
        ),
        sample(
            lambda x: (x + x[..., 1:2].expand_as(x) * 0.1, x[..., :1].expand(3, 2, 5, 4) / 3, x.repeat(1, 1, 1, 2) * 3),
            (1, 2, 5, 7),
            modes="fp16",
        ),
    ],
)
def arithmetic_on_a_tile(op: Op, build: Builder) -> Node:
    """HTP drops the tiling of an operand even if the other does not broadcast it. The result is tiled in its place."""
    small = rerun(op, build, self=_untiled(op["self"]), other=_untiled(op["other"]))
    with build.encoded(op.encoding):
        small = build.reshape(small, [1] * (op.rank - len(shape_of(small))) + shape_of(small))
        return build(aten.repeat.default, small, [size // part for size, part in zip(op.shape, shape_of(small))])


def with_first_expanded(op: Op, build: Builder) -> Node:
    first = op.operand("self")
    with build.encoded(first.encoding):
        lifted = build.reshape(first.node, [1] * (op.rank - first.rank) + first.shape)
        return build.update(self=build(aten.expand.default, lifted, op.shape))


def _is_outer_product(op: Op) -> bool:
    if op.is_float or not all(map(is_tensor, op.args)):
        return False
    first, second = (math.prod(shape_of(node)) for node in op.args)
    return first == second < op.value.numel()


@rule(
    aten.mul.Tensor,
    when=_is_outer_product,
    at=Stage.LAID_OUT,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(lambda x, y: x.view(6) * y.view(6, 1), (3, 2), (3, 2), modes="8a8w 16a8w"),
        sample(lambda i, j: (i[..., None] * j[:, None], i.bmm(j)), integers(2, 3, 3), integers(2, 3, 3), modes="fp16"),
    ],
)
def outer_product(op: Op, build: Builder) -> Node:
    """HTP multiplies views of two integer or quantized tensors of one shape without broadcasting. One is expanded."""
    return with_first_expanded(op, build)


def _spread_after_a_view(x: Tensor) -> Tensor:
    return (x.reshape(-1, 1) @ x.new_tensor([[1.0, 3.0]])).reshape(3, 5, 2).transpose(1, 2)


@rule(
    *(aten.mm, aten.bmm, aten.matmul),
    when=lambda op: op.is_float and op.source.shape[-1] == 1 and all(Op(each).rank > 1 for each in op.args),
    needs=[static_shapes],
    at=Stage.DELEGATE,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(_spread_after_a_view, (1, 3, 1, 5), modes="fp16")],
)
def product_of_one_term(op: Op, build: Builder) -> Node:
    """In fp16, a column times a row misreads a view of a wider tensor. It becomes a product that broadcasts."""
    return build(aten.mul.Tensor, *op.args)


def in_four_dims(node: Node) -> list[int]:
    return [1] * (4 - len(shape_of(node))) + shape_of(node)


def _as_column(node: Node) -> list[int]:
    batch, height, width, depth = in_four_dims(node)
    return [batch, width, height, depth]


def _is_viewed_as(node: Node, shape: list[int]) -> bool:
    views = [user for user in node.users if is_op(user, Kind.RESHAPE | Kind.PERMUTE)]
    return any(in_four_dims(view) == shape or _is_viewed_as(view, shape) for view in views)


def _is_row_that_becomes_a_column(op: Op) -> bool:
    is_wide = op.encoding.bits > 8 if op.encoding else op.dtype == torch.int32
    if not is_wide or op.rank > 4 or not all(is_tensor(op[name]) for name in ("self", "other")):
        return False
    _, height, width, _ = in_four_dims(op.node)
    return height == 1 < width and _is_viewed_as(op.node, _as_column(op.node))


@rule(
    aten.add.Tensor,
    aten.mul.Tensor,
    when=_is_row_that_becomes_a_column,
    at=Stage.LAID_OUT,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(lambda x: (x.relu().view(2, 24) + 1).unsqueeze(1), (4, 3, 4), modes="16a8w"),
        sample(lambda i: (i.view(4, 1, 4, 2) + 2).view(4, 4, 1, 2), integers(32, dtype=torch.int32), modes="fp16"),
    ],
)
def row_that_becomes_a_column(op: Op, build: Builder) -> Node:
    """In 16 bits and int32, it is wrong if `[N, 1, W, C]` is then viewed as `[N, W, 1, C]`. It runs in that shape."""
    return reshaped(op, build, self=_as_column(op["self"]), other=_as_column(op["other"]))
