"""Runs an op in another shape. A view around one dim keeps the pieces within four dims, whatever the op's rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import is_dequantize
from etnpu.exir.graph.op import Op, is_tensor


def reshaped(op: Op, build: Builder, to: Any = None, /, **changes: Any) -> Node:
    """Runs the op, or the op `to`, with some arguments changed, and gives the result the op's shape.

    A list in place of a tensor is that tensor's new shape. Each tensor keeps its encoding.
    """
    for name, change in changes.items():
        if is_tensor(op[name]) and isinstance(change, list):
            with build.encoded(op.operand(name).encoding):
                changes[name] = build.reshape(op[name], change)
    result = rerun(op, build, to, **changes)
    with build.encoded(op.encoding):
        result = build.reshape(result, op.shape)
    return build.as_original(result) if op.is_edge and not is_dequantize(result) else result


def rerun(op: Op, build: Builder, to: Any = None, /, **changes: Any) -> Node:
    """As `build.again`, with the op's own type and encoding."""
    with build.encoded(None):
        result = build(to, *{**op.arguments, **changes}.values()) if to else build.again(**changes)
    result.meta["val"] = result.meta["val"].to(op.dtype)  # A quantized input or weight has the type of its codes.
    return build.encode(result, op.encoding)


def with_batch(op: Op, build: Builder) -> Node:
    return reshaped(op, build, **{next(iter(op.arguments)): [1, *op.source.shape]})


def shape_around(shape: Sequence[int], dim: int) -> list[int]:
    """(everything before `dim`, `dim`, everything after it)."""
    dim %= len(shape)
    return [math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])]


def around(x: Tensor, dim: int) -> Tensor:
    return x.reshape(shape_around(x.shape or (1,), dim))


def rows(x: Tensor, dim: int) -> Tensor:
    """As a matrix with a row for each line along `dim`."""
    framed = around(x, dim)
    return (framed if framed.shape[2] == 1 else framed.transpose(1, 2)).reshape(-1, framed.shape[1])


def from_rows(matrix: Tensor, like: Tensor, dim: int) -> Tensor:
    """Undoes `rows(like, dim)`. The rows may have changed their length."""
    shape = list(like.shape or (1,))
    dim %= len(shape)
    shape[dim], inner = matrix.shape[1], math.prod(shape[dim + 1 :])
    return (matrix if inner == 1 else matrix.reshape(-1, inner, shape[dim]).transpose(1, 2)).reshape(shape)
