"""Norms and activations that the quantizer does not know."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etnpu.backends.arm._passes.ops.registry import rule
from etnpu.backends.transforms.ops.moments import affine
from etnpu.backends.transforms.rewrite.rule import Need, Stage, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import distinct, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.aliases import written_by
from etnpu.exir.graph.op import Op

aten = torch.ops.aten


@rule(
    aten.instance_norm,
    needs=[static_shapes, floats, Need("no statistics to update", lambda op: not written_by(op.node))],
    at=Stage.ANNOTATION,
    why=MISSING_FORM.refusal,
    samples=[sample(operator.call, (2, 3, 16), layer=lambda: nn.InstanceNorm1d(3, affine=True), modes="u55 u85")],
)
@formula
def instance_norm(x: Tensor, weight: Any, bias: Any, eps: float, op: Op, **others: Any) -> Tensor:
    """It is a layer norm of each channel, or with running statistics, a batch norm."""
    if not op["use_input_stats"]:
        return aten.batch_norm(x, weight, bias, others["running_mean"], others["running_var"], False, 0.0, eps, False)
    lines = x.reshape(*x.shape[:2], -1)
    centred = lines - lines.mean(2, True)
    return affine(centred * ((centred * centred).mean(2, True) + eps).rsqrt(), weight, bias)


@rule(
    aten.rms_norm,
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    why=MISSING_FORM.refusal,
    samples=[sample(operator.call, (2, 3, 16), layer=lambda: nn.RMSNorm(16), modes="u55")],
)
@formula
def written_out_rms_norm(x: Tensor, normalized_shape: list[int], weight: Any, eps: float | None) -> Tensor:
    """It is written out, so that each step is quantized."""
    power = (x * x).mean(list(range(-len(normalized_shape), 0)), True)
    scaled = x * (power + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return scaled if weight is None else scaled * weight


_WRITTEN_OUT: dict[Any, Callable[..., Tensor]] = {
    aten.relu6: lambda x: F.hardtanh(x, 0.0, 6.0),
    aten.softshrink: lambda x, width: x - x.clamp(-width, width),
    aten.hardshrink: lambda x, width: torch.where(x.abs() > width, x, torch.zeros_like(x)),
    aten.threshold: lambda x, edge, value: torch.where(x > edge, x, torch.full_like(x, value)),
    aten.channel_shuffle: lambda x, groups: x.reshape(len(x), groups, x.shape[1] // groups, -1).transpose(1, 2),
    **dict.fromkeys((aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout), lambda x, *_: x),
}


@rule(
    *_WRITTEN_OUT,
    when=lambda op: not (op.get("train") or op.get("training")),
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    why=MISSING_FORM.refusal,
    samples=[
        sample(
            lambda x: (F.relu6(x * 4), F.softshrink(x), F.rrelu(x), F.channel_shuffle(x, 2)), (1, 6, 4), modes="u55"
        ),
        sample(lambda x: (F.hardshrink(x), F.threshold(x, 0.1, 2.0)), distinct(16), modes="u85"),
    ],
)
@formula
def written_out_layer(x: Tensor, op: Op) -> Tensor:
    """The quantizer leaves these in float. Each is written with ops that it knows."""
    return _WRITTEN_OUT[op.aten.overloadpacket](x, *op.args[1:])


@rule(
    *(aten.mT, aten.numpy_T, aten.swapaxes, aten.swapdims, aten.narrow.default, aten.ravel, aten.broadcast_to),
    needs=[static_shapes, floats],
    at=Stage.ANNOTATION,
    why=STOCK_BUG.refusal,
    samples=[sample(lambda x: (x + x).mT.abs().narrow(0, 1, 2).abs().swapaxes(0, 1).abs(), (3, 4), modes="u55")],
)
@formula
def other_name_of_a_view(x: Tensor, op: Op) -> Tensor:
    """The quantizer knows these views only by other names, which they get."""
    return op.aten.decompose(x, *op.args[1:])
