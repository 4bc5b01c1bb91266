"""The lines of a transformer, on batches of tokens at sizes where a compiler folds rows into tiles."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from conformance import statements
from conformance.statements import Draft

_MOST_ELEMENTS = 64_000


def tokens_shape(d: Draft) -> tuple[int, ...]:
    heads = d.one((), (), (d.one(2, 3, 4, 8, 12),))
    shape = d.one(1, 2, 2, 3, 4, 8), *heads, d.one(8, 12, 16, 17, 24, 32, 50, 64), d.one(8, 16, 32, 48, 64, 96)
    return shape if math.prod(shape) <= _MOST_ELEMENTS else tokens_shape(d)


def _tokens(d: Draft) -> tuple[str, torch.Tensor]:
    return d.pick(lambda x: x.is_floating_point() and x.numel() and x.dim() in (3, 4))


def linear(d: Draft) -> str:
    a, x = _tokens(d)
    features = d.one(x.shape[-1], x.shape[-1], 1, 16, 40, 128)
    return d.let(f"F.linear({a}, {d.weight(features, x.shape[-1])} / 4, {d.one('None', d.weight(features))})")


def modulation(d: Draft) -> str:
    """Positions, masks, and scales for each sample, head or channel."""
    a, x = _tokens(d)
    other = d.leaf(d.one("x", "m.c"), [d.one(size, 1) for size in x.shape], "float")
    return d.let(f"{a} + {other}", f"{a} * {other}", f"{a} * (1 + {other})", f"{a} * {other}.sigmoid()")


def heads(d: Draft) -> str:
    a, x = _tokens(d)
    if x.dim() == 3:
        return d.let(f"{a}.unflatten(-1, ({d.one(2, 4)}, -1)).transpose(1, 2)", f"{a}.mT")
    return d.let(f"{a}.transpose(1, 2).flatten(2)", f"{a}.flatten(0, 1)", f"{a}.transpose(1, 2)")


def attention(d: Draft) -> str:
    a, x = _tokens(d)
    keys = d.leaf("x", x.shape, "float")
    bias = d.leaf(d.one("x", "m.c"), [d.one(size, 1) for size in x.shape[:-1]] + [x.shape[-2]], "float")
    masking = d.one("None", bias, "is_causal=True")
    return d.let(f"F.scaled_dot_product_attention({a} / 4, {keys}, {keys}, {masking})", f"{a} @ {keys}.mT")


def rotation(d: Draft) -> str:
    a, x = _tokens(d)
    half, (cos, sin) = x.shape[-1] // 2, (d.leaf("m.c", x.shape[-2:], "float") for _ in range(2))
    return d.let(f"{a} * {cos} + torch.cat([-{a}[..., {half}:], {a}[..., :{half}]], -1) * {sin}")


SEQUENCE_LAYERS: dict[Callable[[Draft], str], float] = {
    linear: 4,
    modulation: 6,
    heads: 3,
    attention: 2,
    rotation: 1,
    statements.activation: 4,
    statements.binary: 2,
    statements.norm: 5,
    statements.reduction: 2,
    statements.join: 1,
    statements.part: 1,
}
