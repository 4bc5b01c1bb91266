"""Reads an op that only moves elements as a strided view of its input."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from etnpu._compat.private.torch import unset_fake_temporarily
from etnpu.backends.transforms.strided_plan.strided_view import View
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op, is_static, shape_of

aten = torch.ops.aten

_SPLITS = (aten.split_with_sizes_copy, aten.split_with_sizes)


def moved_from(node: Node) -> tuple[Node, View] | None:
    """The input, and the view of its contiguous memory that `node` is. None for any other op."""
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    if len(call.all_input_nodes) != 1:
        return None
    source = call.all_input_nodes[0]
    values: Any = source.meta.get("val"), node.meta.get("val")
    if not all(is_static(value) and value.numel() for value in values) or values[0].dtype != values[1].dtype:
        return None
    op, whole, size = Op(call), View.contiguous(shape_of(source)), tuple(shape_of(node))
    if is_op(call, Kind.RESHAPE | Kind.COPY):
        return source, View.contiguous(size)
    if is_op(call, Kind.PERMUTE | Kind.EXPAND | Kind.SLICE) and op.aten.is_view:
        with unset_fake_temporarily():
            view = op.aten(torch.empty(whole.size, device="meta"), *call.args[1:], **call.kwargs)
        steps = (stride if length > 1 else 0 for length, stride in zip(size, view.stride()))
        return source, View(size, tuple(steps), view.storage_offset())
    if is_op(call, aten.permute_copy):
        return source, View(size, tuple(whole.stride[dim] for dim in op["dims"]))
    if is_op(call, aten.expand_copy):
        kept = [stride if length > 1 else 0 for length, stride in whole.dims]
        return source, View(size, (*[0] * (len(size) - len(kept)), *kept))
    if not is_op(call, aten.slice_copy, aten.select_copy, *_SPLITS):
        return None
    dim, strides = op.dims[0], list(whole.stride)
    if is_op(call, aten.select_copy):
        start = op["index"] % whole.size[dim]
        del strides[dim]
    elif is_op(call, aten.slice_copy):
        start = range(whole.size[dim])[op["start"] :][0]
        strides[dim] *= op["step"]
    else:
        start = sum(op["split_sizes"][: node.args[1]])
    return source, View(size, tuple(strides), start * whole.stride[dim])
