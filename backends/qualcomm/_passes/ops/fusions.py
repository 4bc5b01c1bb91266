"""Producers and consumers that HTP fuses wrongly, and that an op between them keeps apart."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.utils.constants import QCOM_INSERTED_PERMUTE
from torch import Tensor, nn
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.barrier import barrier
from etnpu.backends.qualcomm._passes.ops.broadcasts import in_four_dims
from etnpu.backends.qualcomm._passes.ops.max_pools import NEGATIVE, misses_end_padding
from etnpu.backends.qualcomm._passes.ops.pad import uniform_value
from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, RULES
from etnpu.backends.qualcomm.utils.target import TILE_SIDE
from etnpu.backends.transforms.ops.frames import rerun
from etnpu.backends.transforms.rewrite.rule import Stage, cpu
from etnpu.backends.transforms.rewrite.samples import integers, sample
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import CASTS, Op, is_static

aten = torch.ops.aten

_LEAST_SAFE_SIDE = 14
_RETILING = aten.native_layer_norm, aten.rms_norm, aten.sigmoid  # HTP folds a long row into a tile for these.


def _apart(*ops: Any, **fields: Any) -> Callable[[Callable[[Op], list[Node]]], object]:
    """Declares a row. Its function finds the producers: operands of the op, or the op itself for all its consumers."""
    fields = {"at": Stage.LAID_OUT, "why": QNN_2_51_FAULT.wrong_values, **fields}
    return lambda find: RULES.declare(find, ops=ops, when=find, fix=partial(_separate, find), **fields)


def _separate(find: Callable[[Op], list[Node]], op: Op, build: Builder) -> Node:
    for producer in dict.fromkeys(find(op)):
        if producer is op.node:
            return build.encode(barrier(build, rerun(op, build)), op.encoding)
        op.node.replace_input_with(producer, build.encode(barrier(build, producer), Op(producer).encoding))
    return op.node


def _repeats_a_row(op: Op) -> bool:
    if not op.is_(aten.add.Tensor, aten.mul.Tensor) or op.rank > 4 or (op.encoding and op.encoding.bits <= 8):
        return False
    _, height, width, _ = in_four_dims(op.node)
    return height > 1 and width > 4 and any(in_four_dims(each)[1:3] == [1, width] for each in op.node.all_input_nodes)


def _is_retiled(op: Op) -> bool:
    """Whether a later op's reshape can move up to `op`. Another such broadcast stops it, once that is mended."""
    waiting, seen = [op.node], set[Node]()
    while waiting:
        for user in map(Op, set(waiting.pop().users) - seen):
            seen.add(user.node)
            if user.is_(*_RETILING):
                return True
            is_pointwise = user.aten and torch.Tag.pointwise in user.aten.tags
            if user.is_(Kind.RESHAPE | Kind.PERMUTE | Kind.CAST) or (is_pointwise and not _repeats_a_row(user)):
                waiting.append(user.node)
    return False


@_apart(
    aten.add.Tensor,
    aten.mul.Tensor,
    samples=[
        sample(lambda x, p: F.layer_norm(x + p, (32,)), (2, 16, 32), (16, 32)),
        sample(lambda x, p: F.rms_norm((x * p + x).view(48, 32), (32,)), (2, 24, 32), (24, 32)),
        sample(lambda x, p: (x + p).half().float().sigmoid(), (2, 16, 32), (16, 32), modes="fp16"),
        sample(lambda x, p: (p + x).sigmoid(), (2, 3, 16, 8), (2, 1, 16, 1), modes="fp16"),
    ],
)
def row_repeated_before_a_norm(op: Op) -> list[Node]:
    """In fp16 and 16 bits, HTP misreads a broadcast such as positions over a batch if a norm or a sigmoid follows."""
    return [op.node] if _repeats_a_row(op) and _is_retiled(op) else []


def _is_large_feature_map(x: Op) -> bool:
    """A convolution's result as it is stored, at sizes that were right in every trial. These hold most cycles."""
    if not (x.rank == 4 and QCOM_INSERTED_PERMUTE in x.node.meta and x.source.is_(aten.convolution)):
        return False
    _, height, width, _ = x.shape
    return min(height, width) >= _LEAST_SAFE_SIDE and height <= 4 * width


@_apart(
    aten.mul.Tensor,
    otherwise=cpu("HTP's 16-bit SiLU is wrong on a tensor of several tiles"),
    samples=[
        sample(
            lambda conv, x: (conv(F.silu(conv(x))), F.silu(x[..., :7, :])),
            (1, 32, 9, 9),
            layer=lambda: torch.nn.Conv2d(32, 32, 1),
            modes="16a8w",
            tolerance=0.02,
        )
    ],
)
def tall_silu(op: Op) -> list[Node]:
    """In 16 bits and over 8 rows, the op that HTP fuses `x * sigmoid(x)` into is wrong for some shapes and neighbours.

    It is left fused if `x` is a convolution's result of at least 14 by 14.
    """
    if not (op.rank > 2 and is_static(op.value) and op.shape[-3] > TILE_SIDE and op.encoding and op.encoding.bits > 8):
        return []
    gated = (x for x, gate in (op.args, op.args[::-1]) if is_op(gate, aten.sigmoid) and gate.args[0] is x)
    return [x for x in gated if not _is_large_feature_map(Op(x))]


def _is_slice(part: Op) -> bool:
    is_view = part.is_(Kind.RESHAPE | Kind.PERMUTE) or part.node.target is operator.getitem
    return _is_slice(part.source) if is_view else part.is_(Kind.SLICE | Kind.SPLIT)


@_apart(
    aten.cat,
    samples=[
        sample(
            lambda i: (F.pad(i[:, 6:11], [1, 2]), F.pad(i.split(4, 1)[1], [2, 0])),
            integers(3, 16, low=1, dtype=torch.int32),
            modes="fp16",
        )
    ],
)
def padded_slice(op: Op) -> list[Node]:
    """In a join of integers, HTP takes zeros beside a slice for the rest of its source."""
    slices = [part for part in op["tensors"] if op.dtype == torch.int32 and _is_slice(Op(part))]
    return slices if len(slices) < len(op["tensors"]) else []


@_apart(
    *CASTS,
    why=QNN_2_51_FAULT.refusal,
    samples=[
        sample(
            lambda linear, x: linear(F.rms_norm(x, [512])).tanh(),
            (1, 32, 512),
            layer=lambda: nn.Linear(512, 1024),
            modes="16a8w",
            keep_float="rms_norm",
            tolerance=0.02,
        )
    ],
)
def float_norm_to_quantized(op: Op) -> list[Node]:
    """HTP fuses an fp16 RMS norm with the cast that quantizes it, and fails to compile a wide layer that follows."""
    return [op["self"]] if op.is_quantized and op.source.is_float and op.source.is_(aten.rms_norm) else []


@_apart(
    aten.view_copy,
    otherwise=cpu("HTP fuses a linear layer and this view of it wrongly"),
    samples=[
        sample(operator.call, (4, 4, 2, 4, 2), layer=lambda: nn.Linear(2, 4), tolerance=0.01),
        sample(lambda layer, x: layer(x).relu(), (4, 4, 2, 4, 2), layer=lambda: nn.Linear(2, 4), modes="8a8w"),
        sample(lambda x: (x @ torch.tensor([[1.0, 2], [3, -4]])).view(1, 4, 2, 2, 1), (8, 2), modes="fp16"),
    ],
)
def linear_of_rank_5(op: Op) -> list[Node]:
    """HTP fuses a matrix product with a view of rank 5, and then crashes or is wrong."""
    source = op.source
    while source.is_(aten.view_copy, aten.relu, aten.hardtanh, aten.clamp):  # HTP fuses these too.
        source = source.source
    is_product = source.is_(aten.linear, aten.matmul, aten.mm) and source.rank < 5
    return [op["self"]] if op.rank == 5 and is_product and op.shape[-1] in (1, source.shape[-1]) else []


@_apart(
    aten.max_pool2d_with_indices,
    at=Stage.DELEGATE,
    otherwise=cpu("HTP fuses the pad before this max pool wrongly"),
    samples=[
        sample(lambda x: F.max_pool2d(F.pad(x * 2, (1, 0, 1, 0), value=-19.0), 2), NEGATIVE, modes="fp16 8a8w"),
        sample(lambda x: F.max_pool2d(F.pad(x * 2, (1, 1, 1, 1), value=-19.0), 2), NEGATIVE, modes="fp16"),
    ],
)
def max_pool_of_pad(op: Op) -> list[Node]:
    """After the model's own pad, HTP reads stale data with an even kernel in fp16, or loses the last column."""
    if not (pad := op.source).is_(aten.constant_pad_nd):
        return []
    starts, ends = pad["pad"][::2], pad["pad"][1::2]
    is_misread = any(map(operator.gt, starts, ends)) or (pad.is_float and misses_end_padding(op, starts))
    return [pad.node] if is_misread else []


def _border_values(op: Op) -> list[float]:
    """What a tensor has just been padded with. HTP also takes a join with a uniform constant for a pad."""
    while op.is_(Kind.RESHAPE | Kind.PERMUTE):
        op = op.source
    if op.is_(aten.cat):
        return [value for part in op["tensors"] if (value := uniform_value(Op(part, op.stored))) is not None]
    return [op["value"]] if op.is_(aten.constant_pad_nd) else []


def _averages_of_pads(x: Tensor) -> list[Tensor]:
    return [
        F.avg_pool2d(F.pad(x, (2, 2, 2, 2)), 2),
        F.avg_pool2d(F.pad(x[0], (1, 0, 1, 0), value=1.0)[None], 3),
        F.avg_pool3d(F.pad(x[None], (1,) * 6), 2),
        F.adaptive_avg_pool2d(F.pad(x, (4, 0, 4, 0)), 1),
        F.avg_pool2d(torch.cat([torch.zeros(1, 4, 2, 16), x], 2), 2),
        F.pad(x, (3, 2, 2, 1)).mean((2, 3), keepdim=True),
    ]


def _convolutions_of_pads(layers: nn.ModuleList, x: Tensor) -> list[Tensor]:
    pads = F.pad(x, (1, 1, 1, 1), value=1.0), F.pad(x, (2, 1, 1, 2)), F.pad(F.pad(x, (2, 2, 2, 2)), (2, 2, 2, 2))
    return [layer(padded) for layer, padded in zip(layers, pads)]


def _convolutions() -> nn.ModuleList:
    layers = nn.Conv2d(16, 16, 3, 1, 1), nn.ConvTranspose2d(16, 16, 6, 3, (0, 1)), nn.Conv2d(16, 16, 4, 2, groups=16)
    return nn.ModuleList(layers)


@_apart(
    *(aten.avg_pool2d, aten.avg_pool3d, aten.adaptive_avg_pool2d, aten.mean, aten.sum),
    *(aten.convolution, aten.constant_pad_nd),
    at=Stage.DELEGATE,
    otherwise=cpu("HTP fuses the pad before this op wrongly"),
    samples=[
        sample(_averages_of_pads, (1, 4, 16, 16), modes="fp16 16a8w"),
        sample(_convolutions_of_pads, (1, 16, 12, 16), layer=_convolutions, modes="fp16 8a8w"),
    ],
)
def unfused_pad(op: Op) -> list[Node]:
    """HTP fuses a pad wrongly into a mean, a pad or a transposed convolution, and one not of zeros into any."""
    values, takes_zeros = _border_values(op.source), op.is_(aten.convolution) and not op["transposed"]
    return [op.source.node] if (any(values) if takes_zeros else values) else []
