"""Ops whose sizes are known only at run time. HTP compiles none of them."""

from __future__ import annotations

import torch
from executorch.backends.transforms.decompose_sdpa import DecomposeScaledDotProductAttention

from etnpu._compat.private.qualcomm import stock
from etnpu.backends.qualcomm._passes.ops.registry import unfixable
from etnpu.backends.transforms.rewrite.rule import as_usual
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.why import STOCK_BUG
from etnpu.exir.graph.op import Op, has_dynamic_size

_FOR_STATIC_SHAPES = (
    *(each for name, each in vars(stock).items() if name.startswith("Decompose")),
    DecomposeScaledDotProductAttention,
    *(stock.CanonicalizeConv, stock.ConvertLinearToConv2d, stock.ExpandBroadcastTensorShape),
    *(stock.FixedLinearKeepDim, stock.FuseConsecutiveReshape, stock.InsertReshapeForReduceOps),
)


@unfixable(
    otherwise=as_usual(hidden_from=_FOR_STATIC_SHAPES),
    why=STOCK_BUG.exception,
    samples=[
        sample(
            lambda layer, x: layer(x).roll(1, 1) * x[0, :, :1],
            (1, 6, 8),
            layer=lambda: torch.nn.Linear(8, 8),
            modes="fp16",
            whole=False,
            dynamic_shapes=(({1: torch.export.Dim("length", min=2, max=6)},),),
        )
    ],
)
def dynamic_size(op: Op) -> bool:
    """An op with a dynamic size runs on the CPU as it was written. Stock's rewrites abort on it, or freeze the size."""
    return has_dynamic_size(op.node) and not op.node.is_impure()  # A hidden write would count as dead code.
