"""Chooses the few samples that are the most likely to show a fault."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from etnpu._compat.private.torch import tree_leaves


def telling(samples: Sequence[Any], most: int, first: Sequence[int] = ()) -> list[int]:
    """The positions of `first`, then of the samples with each input's extremes, and then of evenly spread ones."""
    if len(samples) <= most:
        return list(range(len(samples)))
    table = torch.tensor([_extremes(sample) for sample in samples], dtype=torch.float64)
    beyond = (table - table.median(0).values) / (table.std(0) + 1e-30)
    outliers, places = beyond.max(0)
    extreme = [int(places[at]) for at in outliers.argsort(descending=True, stable=True) if outliers[at] > 0]
    chosen = dict.fromkeys([*first, *extreme])
    chosen = dict.fromkeys(list(chosen)[: max(most - most // 4, len(first))])
    for count in range(max(most - len(chosen), 1), len(samples) + 1):
        spread = ((2 * at + 1) * len(samples) // (2 * count) for at in range(count))
        if len(found := {**chosen, **dict.fromkeys(spread)}) >= most:
            break
    return sorted(list(found)[:most])


def _extremes(sample: Sequence[Any]) -> list[float]:
    """For each input, how high and low it goes, how large and small it is, and how much of it is 0, as padding is."""
    found = []
    for value in tree_leaves(list(sample)):
        if isinstance(value, torch.Tensor):
            x = value.abs() if value.is_complex() else value.double().nan_to_num(0, 0, 0)
            size = float(x.abs().mean()) if x.numel() else 0.0
            found += (
                [float(x.max()), -float(x.min()), size, -size, float((x == 0).double().mean()), x.numel()]
                if x.numel()
                else [0.0] * 6
            )
    return found or [0.0]
