"""Convolutions and linear layers."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from executorch.backends.qualcomm import _passes as stock
from executorch.backends.qualcomm.builders.node_visitor import PER_CHANNEL_ENCODING, dq_ops
from torch import nn
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.registry import rule, unfixable
from etnpu.backends.qualcomm.target import Trait
from etnpu.backends.transforms.rewrite.builder import Builder
from etnpu.backends.transforms.rewrite.op import (
    Op,
)
from etnpu.backends.transforms.rewrite.rule import Need, Stage, as_usual, cpu
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.exir.backend.reasons import Cause
from etnpu.exir.program.provenance import get_note

aten = torch.ops.aten

MOST_GROUPS = 32  # Without its groups, the weight and the work grow by this factor.
IN_BLOCKS = "etnpu_weight_in_blocks"  # The note on a layer whose weight the quantizer will cut into blocks.
_LAYERS = (
    *(aten.linear, aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
)


def _grouped_transposed(dims: int, groups: int) -> Callable[[], nn.Module]:
    def layer() -> nn.Module:
        conv = (nn.ConvTranspose2d, nn.ConvTranspose3d)[dims - 2](groups * 3, groups * 4, 2, 2, groups=groups)
        conv.weight.data *= torch.linspace(0.3, 2, 4).view(-1, *[1] * dims)
        return conv

    return layer


@rule(
    aten.conv_transpose2d,
    aten.conv_transpose3d,
    when=lambda op: op["groups"] > 1,
    needs=[
        Need(f"at most {MOST_GROUPS} groups", lambda op: op["groups"] <= MOST_GROUPS),
        Need("a stored weight", lambda op: op.operand("weight").is_weight),
    ],
    at=Stage.ANNOTATION,
    on=Trait.FINAL_WEIGHTS,
    otherwise=as_usual(),
    samples=[
        sample(operator.call, (1, 6, 3, 3), layer=_grouped_transposed(2, 2), modes="8a8w"),
        sample(operator.call, (1, 6, 3, 3, 3), layer=_grouped_transposed(3, 2), modes="8a8w"),
    ],
)
def ungrouped_transposed_conv(op: Op, build: Builder) -> Node:
    """Before it is quantized, one with groups gets a block-diagonal weight and one group."""
    groups, weight = op["groups"], op.stored.tensor(op["weight"])
    blocks = torch.as_tensor(weight).detach().unflatten(0, (groups, -1))
    dense = blocks.new_zeros(groups, blocks.shape[1], groups, *blocks.shape[2:])
    dense[range(groups), :, range(groups)] = blocks
    return build.update(weight=build.constant(dense.flatten(2, 3).flatten(0, 1), "weight"), groups=1)


@unfixable(
    aten.convolution,
    otherwise=cpu("HTP computes this grouped transposed convolution wrongly: use one group"),
    samples=[
        sample(operator.call, (1, 6, 3, 3, 3), layer=_grouped_transposed(3, 2), modes="fp16", whole=False),
        sample(operator.call, (1, 99, 3, 3), layer=_grouped_transposed(2, 33), modes="8a8w", whole=False),
    ],
)
def grouped_transposed_conv(op: Op) -> bool:
    """HTP ignores the groups of a transposed one in 3-d, and misreads per-channel scales in 2-d."""
    return op["transposed"] and op["groups"] > 1 and (op.rank == 5 or op["weight"].target in PER_CHANNEL_ENCODING)


@unfixable(
    aten.convolution,
    otherwise=cpu(
        "QNN takes a 1-d or a dilated transposed convolution only with a stored weight",
        Cause.SHAPE,
        hidden_from=[stock.CanonicalizeConv],
    ),
    on=Trait.QNN,
    samples=[sample(lambda x, w: F.conv1d(x, w.tanh()), (1, 2, 7), (3, 2, 3), modes="fp16", whole=False)],
)
def computed_conv_weight(op: Op) -> bool:
    """In 1-d, or transposed and dilated, stock takes the first operand of a computed weight for the weight."""
    weight = op.operand("weight")
    is_rewritten = len(op["stride"]) == 1 or (op["transposed"] and set(op["dilation"]) != {1})
    return is_rewritten and not (weight.source if weight.node.target in dq_ops else weight).is_weight


def _exact_in_4_bits() -> nn.Module:
    layer = nn.Linear(64, 32)
    layer.weight.data, layer.bias.data = torch.randint(-1, 2, (32, 64)) / 4, torch.randn(32) * 3
    return layer


@rule(
    aten.linear,
    when=lambda op: op["bias"] is not None and get_note(op.node, IN_BLOCKS),
    at=Stage.ANNOTATION,
    otherwise=as_usual(),
    samples=[sample(operator.call, (3, 64), layer=_exact_in_4_bits, modes="16a4w_block", intermittent=True)],
)
def bias_beside_blocks(op: Op, build: Builder) -> Node:
    """With a weight in blocks, HTP is wrong in some compiles of one graph. The bias is added afterwards."""
    return build(aten.add.Tensor, build(aten.linear.default, op["input"], op["weight"]), op["bias"])


@rule(
    *_LAYERS,
    when=lambda op: isinstance(op["bias"], Node) and op["bias"].op == "get_attr" and len(op["bias"].users) > 1,
    at=Stage.ANNOTATION,
    otherwise=as_usual(),
    samples=[
        sample(
            lambda conv, x: (conv(x * 20), conv(x * 0.3)), (1, 3, 6, 6), layer=lambda: nn.Conv2d(3, 4, 3), modes="8a8w"
        )
    ],
)
def shared_bias(op: Op, build: Builder) -> Node:
    """A bias has the scale of its call's input, so a layer that is called twice quantizes it for each call."""
    with build.graph.inserting_before(op.node):
        return build.update(bias=build.graph.node_copy(op["bias"]))
