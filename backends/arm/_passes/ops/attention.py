"""Attention that no quantizer has decomposed."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch.fx import Node

from etnpu.backends.arm._passes.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import Stage
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.why import STOCK_BUG
from etnpu.backends.transforms.strided.refresh_strides import copy_with_strides_of
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op


@rule(
    torch.ops.aten.scaled_dot_product_attention,
    at=Stage.EXPORT,
    why=STOCK_BUG.exception,
    samples=[
        sample(lambda x: F.scaled_dot_product_attention(x, x, x).reshape(-1, 4), (1, 2, 5, 4), modes="tosa-fp"),
        sample(
            lambda x: F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).transpose(1, 2).reshape(-1, 8),
            (2, 5, 2, 4),
            modes="tosa-fp",
        ),
    ],
)
def attention_strides(op: Op, build: Builder) -> Node:
    """It is decomposed after each reshape has become a view, so its result gets eager's strides back."""
    return copy_with_strides_of(op.value, build.again(), build)
