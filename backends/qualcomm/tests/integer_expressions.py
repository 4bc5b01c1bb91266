"""Ops on masks and integers. One model returns them all, since a lowering costs more than an op."""

import torch
import torch.nn.functional as F


def masks(a, b, x):
    logic = [~a, a & b, a | b, a ^ b, a * b, a + b, a == b, a > b, a == 0, a.logical_or(b), a.logical_xor(x)]
    counts = [a * 5, a.sum(-1), a.cumsum(-1), a.long() - 1, a.any(-1), a.all(0, keepdim=True), a.any(), x.all()]
    moves = [a[:, 1:], a[0], a.flip(0), F.pad(a, (1, 1)), torch.where(a, b, ~b)]
    return [*logic, *counts, *moves, x * a, x.masked_fill(~a, 0.0), x.bool(), x.long()]


def division(i, j):
    rounded = [i.div(j, rounding_mode="trunc"), i.div(3, rounding_mode="floor")]
    return [i // 2, i // -3, i // j, 7 // j, i % 7, i % j, i.fmod(j), *rounded]


def integers(i, j):
    bits = [~i, i & j, i | 3, i ^ j, j << 3, i >> 2]
    comparisons = [i < 0.5, i >= -1.5, i == 2.0, i == 2.5, i == j, i.bool()]
    return [*bits, *comparisons, -i, i.sign(), j.clamp(-9, 9) ** 3, j.sum(), j.sum(-1), F.pad(i, (1, 2, 0, 1), value=3)]
