"""Normalization layers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule, unfixable
from etnpu.backends.qualcomm.utils.target import TILE_SIDE, Trait
from etnpu.backends.transforms.ops.frames import reshaped
from etnpu.backends.transforms.ops.moments import affine
from etnpu.backends.transforms.rewrite.rule import Need, Stage, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import distinct, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, dtype_of, is_tensor

aten = torch.ops.aten

_CHANNEL_BLOCK = 64
_STATISTICS = ("weight", "bias", "running_mean", "running_var")


def _as_image(op: Op) -> list[int]:
    batch, channels, *sizes = op.shape
    return [batch, channels, math.prod(sizes[:-1]), math.prod(sizes[-1:])]


def _has_wider_weights(op: Op) -> bool:
    return op.source.dtype == torch.float16 and any(dtype_of(each) == torch.float32 for each in op.node.all_input_nodes)


@rule(
    *(aten.layer_norm, aten.group_norm, aten.batch_norm, aten.instance_norm, aten.rms_norm),
    when=lambda op: all(map(is_tensor, op.node.all_input_nodes)) and _has_wider_weights(op),
    why=MISSING_FORM.refusal,
    samples=[sample(lambda norm, x: norm(x.half()).float(), (4, 8), layer=lambda: nn.LayerNorm(8), modes="fp16")],
)
def norm_under_autocast(op: Op, build: Builder) -> Node:
    """Neither HTP nor the CPU takes an fp16 input with fp32 weights, as autocast leaves them. The input is cast."""
    return build.cast(build.again(input=build.cast(op["input"], torch.float32)), op.dtype)


@rule(
    aten.group_norm,
    when=lambda op: op.shape[1] % _CHANNEL_BLOCK,
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(lambda x: F.group_norm(torch.cat([x, x * 2], 1), 2), (1, 20, 4, 4), modes="8a8w 16a8w"),
        sample(lambda x: F.group_norm(F.silu(x), 32), (1, 96, 4, 4), modes="16a8w"),
        sample(lambda norm, x: norm(x.tanh()), (1, 32), layer=lambda: nn.GroupNorm(2, 32), modes="8a8w"),
    ],
)
@formula
def quantized_group_norm(x: Tensor, num_groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    """After some ops it gives zeros, unless its channels are a multiple of 64. It is a layer norm of each group."""
    groups = x.reshape(len(x), num_groups, -1)
    return affine(F.layer_norm(groups, groups.shape[2:], eps=eps).reshape(*x.shape[:2], -1), weight, bias)


@rule(
    *(aten.group_norm, aten.native_group_norm),
    when=lambda op: op.rank != 4,
    needs=[static_shapes, Need("a call of `F.group_norm`", lambda op: op.is_(aten.group_norm))],
    otherwise=cpu("HTP's group norm is right in four dims only"),
    on=Trait.QNN,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(
            lambda norm, x: norm(x + torch.arange(4.0).view(4, 1, 1)),
            (4, 6, 5),
            layer=lambda: nn.GroupNorm(2, 6),
            tolerance=0.01,
        )
    ],
)
def group_norm_rank(op: Op, build: Builder) -> Node:
    """In three dims, HTP takes the batch for a spatial dim. It runs in four."""
    return reshaped(op, build, input=_as_image(op))


def _batch_norm(channels: int, kind: Any = nn.BatchNorm1d, **options: Any) -> Callable[[], nn.Module]:
    def layer() -> nn.Module:
        norm = kind(channels, eps=0.1, track_running_stats=True, **options)
        for tensor in (*norm.parameters(), norm.get_buffer("running_mean")):
            tensor.data.normal_()
        norm.get_buffer("running_var").uniform_(0.1, 2)
        return norm

    return layer


def _has_stored_statistics(op: Op) -> bool:
    given = [op.operand(name) for name in _STATISTICS if op[name] is not None]
    return op["running_mean"] is not None and all(each.is_weight for each in given)


def _as_affine(op: Op) -> tuple[Tensor, Tensor]:
    """The factor and the shift of each channel."""
    given: list[Any] = [op[name] and op.operand(name).constant for name in _STATISTICS]
    weight, bias, mean, variance = given
    factor = (1 if weight is None else weight.detach()) * (variance.double() + op["eps"]).rsqrt()
    shift = (0 if bias is None else bias.detach()) - factor * mean
    return factor.to(op.dtype), shift.to(op.dtype)


_stored_statistics = Need("stored weights and statistics", _has_stored_statistics)


@rule(
    aten.batch_norm,
    when=lambda op: not op["training"],
    needs=[static_shapes, floats, _stored_statistics],
    at=Stage.ANNOTATION,
    on=Trait.FINAL_WEIGHTS,
    why=STOCK_BUG.wrong_values,
    samples=[sample(operator.call, (4, 3), layer=_batch_norm(3), modes="8a8w 16a8w")],
)
def batch_norm_before_quantizing(op: Op, build: Builder) -> Node:
    """Stock gives the folded weight of a lone one the encoding of the unfolded. It becomes a depthwise convolution."""
    factor, shift = _as_affine(op)
    weight, bias = build.constant(factor.view(-1, 1, 1, 1), "weight"), build.constant(shift, "bias")
    image = build.reshape(op["input"], _as_image(op))
    return build.reshape(build(aten.conv2d.default, image, weight, bias, [1, 1], [0, 0], [1, 1], len(shift)), op.shape)


def _is_folded(op: Op) -> bool:
    return op["eps"] == 0 and op["bias"] is not None and not op.is_quantized


@rule(
    aten._native_batch_norm_legit_no_training,
    when=lambda op: not _is_folded(op),
    needs=[Need("a model quantized after training, with etnpu", lambda op: not op.is_quantized), _stored_statistics],
    at=Stage.ENCODED,
    otherwise=cpu("QNN's builder folds this batch norm's statistics wrongly"),
    why=STOCK_BUG.wrong_values,
    samples=[
        sample(operator.call, (4, 3, 5), layer=_batch_norm(3, affine=affine), modes="fp16") for affine in (True, False)
    ],
)
def batch_norm(op: Op, build: Builder) -> Node:
    """Stock's builder ignores `eps`, and without a bias the mean too. The statistics are folded first."""
    factor, shift = _as_affine(op)
    values = factor, shift, torch.zeros_like(shift), torch.ones_like(shift)
    return build.update(**{name: build.constant(value, name) for name, value in zip(_STATISTICS, values)}, eps=0.0)


@rule(
    aten.instance_norm,
    when=lambda op: not op["use_input_stats"],
    otherwise=cpu("QNN's instance norm ignores running statistics"),
    on=Trait.QNN,
    why=STOCK_BUG.refusal,
    samples=[sample(operator.call, (2, 3, 5), layer=_batch_norm(3, nn.InstanceNorm1d))],
)
def tracked_instance_norm(op: Op, build: Builder) -> Node:
    """QNN's ignores running statistics. With those, it is a batch norm."""
    return build(
        aten.batch_norm.default, op["input"], *(op[name] for name in _STATISTICS), False, 0.0, op["eps"], False
    )


@unfixable(
    aten.rms_norm,
    otherwise=cpu("in fp16, HTP can get a norm over one element wrong"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: F.rms_norm(x, [1]), distinct(3, 1), modes="fp16", whole=False, intermittent=True)],
)
def rms_norm_of_one_element(op: Op) -> bool:
    """In fp16 it is wrong after some views of rank 5."""
    return op.is_float and math.prod(op["normalized_shape"]) == 1


def _has_rows_beyond_a_tile(op: Op) -> bool:
    is_stacked = any(statically_known_true(size > 1) for size in op.shape[:-2])
    return is_stacked and any(statically_known_true(size > TILE_SIDE) for size in op.shape[:-1])


@rule(
    aten.rms_norm,
    when=_has_rows_beyond_a_tile,
    needs=[static_shapes],
    at=Stage.ENCODED,
    otherwise=cpu("HTP's RMS norm is wrong with this many rows in several dims"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(operator.call, shape, layer=lambda: nn.RMSNorm(32), modes="fp16 8a8w")
        for shape in ((1, 17, 4, 32), (2, 24, 32))
    ],
)
def rms_norm_of_a_tall_tensor(op: Op, build: Builder) -> Node:
    """It is wrong for many batches or heads with a size over 8 before the last dim. Those dims are merged."""
    return reshaped(op, build, input=[1, math.prod(op.shape[:-1]), op.shape[-1]])


@rule(
    aten.native_batch_norm,
    when=lambda op: not op["training"],
    why=MISSING_FORM.refusal,
    samples=[
        sample(
            lambda m, x: aten.native_batch_norm(x, *(getattr(m, name) for name in _STATISTICS), False, 0.1, m.eps),
            (4, 3, 5),
            layer=_batch_norm(3),
        )
    ],
)
def batch_norm_with_empty_statistics(op: Op, build: Builder) -> list[Node | None]:
    """Outside training it returns empty statistics, which become constants."""
    result = build(aten.batch_norm.default, *op.args, False)
    empty = op.node.meta["val"][1:]
    return [result, *(build.constant(torch.empty(each.shape, dtype=each.dtype)) for each in empty)]


@unfixable(
    aten.native_layer_norm,
    otherwise=cpu("HTP's quantized layer norm is wrong over this many elements"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: F.layer_norm(x, [196, 768]), (196, 768), modes="16a8w 8a8w", whole=False)],
)
def long_layer_norm(op: Op) -> bool:
    """It can be wrong over more than 32,768 elements in 8 bits, or 65,536 in 16."""
    if (encoding := op.source.encoding) is None:
        return False
    return statically_known_true(math.prod(op["normalized_shape"]) > (2**16 if encoding.bits > 8 else 2**15))
