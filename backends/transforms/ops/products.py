"""Layers that are sums of products: bilinear ones, bags of embeddings, and the experts of a mixture."""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import Need, static_shapes
from etnpu.backends.transforms.rewrite.samples import integers, positions, sample
from etnpu.backends.transforms.rewrite.tracing import formula, is_known, traced
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, is_integer, is_static

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)  # The modes of `embedding_bag`.
_SCALED_PRODUCTS = aten.addmm, aten.addmv, aten.addbmm, aten.baddbmm
_GROUPED_PRODUCTS = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")


@rule(
    aten.bilinear,
    needs=[static_shapes],
    why=MISSING_FORM.refusal,
    samples=[sample(operator.call, (2, 3, 4), (2, 3, 5), layer=lambda: nn.Bilinear(4, 5, 6), tolerance=0.01)],
)
@formula
def bilinear(x: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer on the outer product of the two inputs."""
    pairs = x.reshape(-1, x.shape[-1], 1) * input2.reshape(-1, 1, input2.shape[-1])
    return F.linear(pairs.reshape(len(pairs), -1), weight.reshape(len(weight), -1), bias)


@rule(
    *_SCALED_PRODUCTS,
    when=lambda op: is_integer(op.dtype) and any(isinstance(op[name], float) for name in ("alpha", "beta")),
    why=MISSING_FORM.refusal,
    samples=[
        sample(
            lambda c, a: (c.addbmm(a, a, beta=0.6, alpha=2.5), c.baddbmm(a, a, beta=1.6, alpha=-2.5)),
            *(integers(3), integers(2, 3, 3)),
            modes="fp16",
        )
    ],
)
def fractional_factors(op: Op, build: Builder) -> Node:
    """With integer operands, `alpha` and `beta` lose their fractions, as in eager."""
    return build.update(alpha=int(op["alpha"]), beta=int(op["beta"]))


@rule(
    *_SCALED_PRODUCTS,
    when=lambda op: all(map(is_static, op.tensors)) and op.value.numel() and not Op(op.args[1]).value.numel(),
    needs=[Need("a `beta` that is not zero", lambda op: op["beta"])],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda c, a: c.addmm(a, a.t(), beta=2), (3,), (3, 0))],
)
@formula
def sum_with_no_products(x: Tensor, beta: float, op: Op) -> Tensor:
    """A product over an empty dim adds nothing."""
    return x.expand(op.shape) * torch.tensor(beta).to(x.dtype)


@rule(
    aten.addbmm,
    needs=[static_shapes],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda c, a, b: c.addbmm(a, b, beta=2, alpha=0.5), (3, 5), (2, 3, 4), (2, 4, 5))],
)
@formula
def addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: float, alpha: float) -> Tensor:
    """One matrix product over the batch and the inner dim together."""
    total = (batch1.transpose(0, 1).flatten(1) @ batch2.flatten(0, 1)) * alpha
    return total + x * beta if beta else total


def _bag_tensors(op: Op) -> list[Tensor]:
    """Without the results that are only for training, which may be empty."""
    return [Op(node).value for node in (op.node, *op.node.all_input_nodes)]


def _is_evenly_cut(offsets: Tensor, bags: int, count: int) -> bool:
    return (
        is_known(offsets)
        and not count % bags
        and torch.equal(offsets[:bags].long(), torch.arange(bags) * count // bags)
    )


@rule(
    aten.embedding_bag,
    needs=[
        Need("static shapes, none empty", lambda op: all(is_static(t) and t.numel() for t in _bag_tensors(op))),
        Need("that only its first result is used", lambda op: not any(map(op.uses, (1, 2, 3)))),
    ],
    why=MISSING_FORM.refusal,
    samples=[
        sample(
            operator.call, positions(3, 4, below=9), layer=lambda: nn.EmbeddingBag(9, 6, padding_idx=2), tolerance=0.01
        ),
        *(
            sample(
                operator.call,
                *(positions(7, below=9), lambda: torch.tensor([0, 3, 3])),
                layer=lambda mode=mode: nn.EmbeddingBag(9, 6, mode=mode),  # type: ignore[misc]
                modes="fp16",
            )
            for mode in ("sum", "max")
        ),
    ],
)
@formula
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    op: Op,
    padding_idx: int | None = None,
) -> list[Tensor]:
    """A lookup, and a reduction under a mask of each bag's members."""
    bags, count = op.shape[0], len(indices)
    found = F.embedding(indices, weight)
    found = found if per_sample_weights is None else found * per_sample_weights[:, None]
    if len(offsets) == bags and _is_evenly_cut(offsets, bags, count):
        found, indices, is_member = found.reshape(bags, count // bags, -1), indices.reshape(bags, -1), None
    else:
        bounds = offsets if len(offsets) > bags else torch.cat([offsets, torch.tensor([count], dtype=offsets.dtype)])
        places = torch.arange(count, dtype=offsets.dtype)[None]
        found, indices, is_member = (
            found[None],
            indices[None],
            (bounds[:-1, None] <= places) & (places < bounds[1:, None]),
        )
    if padding_idx is not None:
        is_word = indices != padding_idx % len(weight)
        is_member = is_word if is_member is None else is_member & is_word
    if is_member is None:
        return [{_SUM: torch.sum, _MEAN: torch.mean, _MAX: torch.amax}[mode](found, 1)]  # type: ignore[operator]
    members = is_member.int()
    sizes = members.sum(1, keepdim=True)
    if mode == _MAX:
        largest = torch.where(members[:, :, None] > 0, found, found.amin(1, keepdim=True)).amax(1)
        return [torch.where(sizes > 0, largest, 0.0)]
    shares = members.to(found.dtype)
    total = (shares @ found[0] if len(found) == 1 else shares[:, None] @ found).reshape(bags, -1)
    return [total if mode == _SUM else total / sizes.clamp(min=1).to(found.dtype)]


def _by_groups(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    groups, depth, width = weights.shape
    every = F.linear(x, weights.transpose(1, 2).reshape(groups * width, depth)).reshape(len(x), groups, width)
    row = torch.arange(len(x), dtype=ends.dtype).view(-1, 1, 1)
    # Counted, since HTP cannot compile `ends` shifted by a `cat` when they are a running sum.
    group = (ends.reshape(1, -1, 1) <= row).to(torch.int32).sum(1, keepdim=True, dtype=torch.int32)
    return torch.where(group == torch.arange(groups, dtype=torch.int32).view(1, -1, 1), every, 0.0).sum(1)


@rule(
    when=lambda op: op.aten._schema.name in _GROUPED_PRODUCTS,
    needs=[
        static_shapes,
        Need(
            "a matrix, a stack of weights, offsets and no bias",
            lambda op: [Op(n).rank for n in op.node.all_input_nodes] == [2, 3, 1] and op.get("bias") is None,
        ),
    ],
    why=MISSING_FORM.refusal,
    samples=[
        sample(
            lambda layer, x, ends: aten._grouped_mm(x, layer.weight.view(4, 8, 8).mT, ends),
            *((6, 8), lambda: torch.tensor([1, 3, 3, 6], dtype=torch.int32)),
            layer=lambda: nn.Linear(8, 32),
            tolerance=0.01,
        )
    ],
)
def grouped_product(op: Op, build: Builder) -> Any:
    """`grouped_mm`, by which transformers runs a mixture of experts, applies every expert to every row.

    A mask then keeps each row's own, so the work grows with the number of experts.
    """
    return traced(op, build, _by_groups, *op.node.all_input_nodes)
