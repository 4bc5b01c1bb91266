"""Attention, in the forms that ExecuTorch's decomposition misreads."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from executorch.backends.transforms.decompose_sdpa import DecomposeScaledDotProductAttention
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etnpu.backends.qualcomm._passes.ops.registry import rule
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.ops.frames import reshaped
from etnpu.backends.transforms.rewrite.rule import Stage, as_usual, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.why import STOCK_BUG
from etnpu.backends.transforms.strided.refresh_strides import copy_with_strides_of
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op

aten = torch.ops.aten

_OPERANDS = "query", "key", "value"


@rule(
    aten.scaled_dot_product_attention,
    when=lambda op: op.rank <= 4 and any(op.operand(name).rank < 4 for name in _OPERANDS),
    needs=[static_shapes],
    on=Trait.QNN,
    why=STOCK_BUG.exception,
    samples=[sample(lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True), (4, 3, 8), (4, 6, 8))],
)
def attention_without_batch(op: Op, build: Builder) -> Node:
    """Stock takes dim 1 for the heads, and aborts if the lengths there differ. The operands get four dims."""
    return reshaped(op, build, **{name: [1, 1, 1, *op.operand(name).shape][-4:] for name in _OPERANDS})


def _is_misread(op: Op) -> bool:
    query, key = op.operand("query").shape, op.operand("key").shape
    if len(query) != 4 or len(key) != 4:
        return True
    return not (op["enable_gqa"] or statically_known_true(query[1] == key[1]))


@rule(
    aten.scaled_dot_product_attention,
    when=_is_misread,
    at=Stage.EXPORT,
    otherwise=as_usual(hidden_from=[DecomposeScaledDotProductAttention]),
    on=Trait.QNN,
    why=STOCK_BUG.exception,
    samples=[
        sample(lambda q, k: F.scaled_dot_product_attention(q, k, k).view(-1), (1, 4, 3, 8), (1, 1, 6, 8), modes="fp16")
    ],
)
def attention_that_stock_misreads(op: Op, build: Builder) -> Node:
    """Stock aborts on keys that broadcast, and on more than four dims.

    PyTorch's own decomposition is used, and its result gets eager's strides back.
    """
    return copy_with_strides_of(op.value, build.again(), build)
