"""Widens 16-bit ranges for inputs that calibration did not see. There a bit of precision costs less than clipping.

A tensor gets room in proportion to how much its extremes vary between samples. One whose peak is the same in each,
as massive activations are, gets none.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torchao.quantization.pt2e import MinMaxObserver

from etnpu._runner import is_real

_FEWEST_STEPS = 2**15
_SPREADS = 4  # A spread is the way from the median sample's extreme to the farthest.


@contextlib.contextmanager
def headroom(observers: Iterable[Any]) -> Iterator[Any]:
    """Surrounds a calibration, which calls what this gives after each sample."""
    wide = {each for each in observers if isinstance(each, MinMaxObserver) and _steps(each) >= _FEWEST_STEPS}
    current: dict[Any, tuple[float, float]] = {}
    extremes: dict[Any, list[tuple[float, float]]] = {observer: [] for observer in wide}

    def record(observer: Any, inputs: tuple[Tensor, ...]) -> None:
        values = getattr(observer, "ordinary", torch.Tensor.detach)(inputs[0])
        if is_real(values) and not isinstance(inputs[0], torch.nn.Parameter):
            (low, high), (lowest, highest) = map(float, values.aminmax()), current.get(observer, (0.0, 0.0))
            current[observer] = min(low, lowest), max(high, highest)

    def end_sample() -> None:
        while current:
            observer, ends = current.popitem()
            extremes[observer].append(ends)

    with contextlib.ExitStack() as hooks:
        for observer in wide:
            hooks.enter_context(observer.register_forward_pre_hook(record))
        yield end_sample
    for observer, seen in extremes.items():
        if len(seen) > 1:
            sizes = torch.tensor(seen).abs()
            spread = sizes.amax(0) - sizes.median(0).values
            ends = (sizes.amax(0) + _SPREADS * spread) * torch.tensor([-1, 1])
            if ends.isfinite().all() and spread.any():
                observer(ends)


def _steps(observer: MinMaxObserver) -> int:
    return observer.quant_max - observer.quant_min
