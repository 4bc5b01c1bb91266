"""HTP's Pad, which can leave zeros or stale data after the end of its last axis."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.utils.constants import QCOM_AXIS_ORDER
from torch import Tensor
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.ops.pads import padded_sides
from etnpu.backends.transforms.rewrite.rule import Need, Stage, cpu
from etnpu.backends.transforms.rewrite.samples import integers, sample
from etnpu.backends.transforms.rewrite.tracing import is_known
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op, is_static

aten = torch.ops.aten

_static_sizes = Need("static shapes", lambda op: is_static(op.value))


def _last_axis(op: Op) -> int:
    """In NHWC, that is the channels."""
    return op.node.meta.get(QCOM_AXIS_ORDER, range(op.rank))[-1]


def _with_border(op: Op, build: Builder, width: int, value: float) -> Node | None:
    """The op, with the last `width` elements of its last axis written again by a select."""
    if width <= 0:
        return None
    dim = _last_axis(op)
    size = op.shape[dim]
    mask = (torch.arange(size) < size - width).view([size if d == dim else 1 for d in range(op.rank)])
    if op.rank > 4:  # There HTP's select does not broadcast over the first axis.
        first = op.node.meta.get(QCOM_AXIS_ORDER, [0])[0]
        mask = mask.repeat_interleave(op.shape[first], first)
    is_inside = build.constant(mask, "inside")
    padded = build.as_original(build.again())
    border = build.as_original(build(aten.full.default, list(mask.shape), value, dtype=op.dtype))
    return build.as_original(build(aten.where.self, is_inside, padded, border))


def _end_of_last_axis(pad: Op) -> int:
    return next((end for dim, _, end in padded_sides(pad) if dim == _last_axis(pad)), 0)


def _pads(x: Tensor) -> list[Tensor]:
    pads = F.pad(x.relu(), (0, 1), value=1.0), F.pad(x.tanh(), (0, 2, 1, 1), value=-3.0), F.pad(x.exp(), (0, 1))
    return [padded * 2 for padded in pads]


_border_rule = functools.partial(
    rule, at=Stage.LAID_OUT, needs=[_static_sizes], otherwise=cpu("HTP loses the end of a padded last axis")
)


@_border_rule(
    aten.constant_pad_nd,
    when=lambda op: op.is_quantized,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(_pads, (1, 4, 4, 6), modes="16a8w")],
)
def quantized_pad_border(op: Op, build: Builder) -> Node | None:
    """HTP can leave zeros or stale data after the end of the last axis, which in NHWC is the channels.

    Whether it does depends on the ops around it, so a select always writes that border again.
    """
    return _with_border(op, build, _end_of_last_axis(op), op["value"])


@_border_rule(
    aten.constant_pad_nd,
    when=lambda op: not op.is_quantized,
    on=Trait.AFTER_V68,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(_pads, (1, 4, 4, 6), modes="fp16"), sample(_pads, (2, 2, 3, 2, 5), modes="fp16")],
)
def float_pad_border(op: Op, build: Builder) -> Node | None:
    """An fp16 pad can lose the end of its last axis, so a select writes that again. V68 does not have this fault."""
    return _with_border(op, build, _end_of_last_axis(op), op["value"])


def uniform_value(op: Op) -> float | None:
    """The one value of a tensor that is filled with it."""
    while op.is_(Kind.CAST | Kind.RESHAPE | Kind.PERMUTE | Kind.EXPAND):
        op = op.source
    if op.is_(aten.full):
        return op["fill_value"]
    tensor = op.constant
    if tensor is None or not is_known(tensor):  # exir gives a partitioner no values.
        return None
    if not tensor.numel() or tensor.min() != tensor.max():
        return None
    if tensor.is_floating_point() or not op.is_quantized:
        return tensor.min().item()
    return float(op.encoding.decode(tensor.min())) if op.encoding else None


def _appended(cat: Op) -> Op:
    return Op(cat["tensors"][-1], cat.stored)


@_border_rule(
    aten.cat,
    when=lambda op: not op.is_float and op.dtype != torch.bool and uniform_value(_appended(op)) is not None,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda x: torch.cat([F.pad(x.sigmoid(), (0, 0, 1, 1)), torch.zeros(1, 4, 6, 2)], -1) * 2,
            (1, 4, 4, 6),
            modes="16a8w",
        ),
        sample(lambda i: F.pad(i, (0, 2), value=1), integers(3, 3, 3, 3), modes="fp16"),
    ],
)
def appended_constant(op: Op, build: Builder) -> Node | None:
    """Appending a uniform constant to codes or integers has the same fault, and gets the same select."""
    dim, value = _last_axis(op), uniform_value(_appended(op))
    if value is None or op["dim"] % op.rank != dim:
        return None
    return _with_border(op, build, _appended(op).shape[dim], value)
