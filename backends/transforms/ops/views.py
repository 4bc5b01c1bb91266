"""Views that are valid only with eager's strides."""

from __future__ import annotations

import itertools
import operator

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import Need
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.why import STOCK_BUG
from etnpu.backends.transforms.strided.refresh_strides import AS_RESHAPE
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, is_static


def _may_merge_dims(view: Op) -> bool:
    """A view that only splits dims is valid with any strides."""
    if not all(map(is_static, view.tensors)):
        return True
    before, after = ({1, *itertools.accumulate(each.shape, operator.mul)} for each in (view.source, view))
    return not before <= after


def _joined_heads(x: Tensor) -> Tensor:
    heads = x.transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).contiguous().view(-1, 8)


@rule(
    *AS_RESHAPE,
    when=_may_merge_dims,
    needs=[Need("that nothing writes to its memory", lambda op: not op.stored.is_written(op.node))],
    why=STOCK_BUG.exception,
    samples=[sample(_joined_heads, (2, 5, 2, 4))],
)
def view_that_merges_dims(op: Op, build: Builder) -> Node:
    """A reshape. Decomposing an earlier op, such as attention over a batch, can give strides on which a view aborts."""
    return build(AS_RESHAPE[op.aten], *op.args)
