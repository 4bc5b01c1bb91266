"""The values that a reducing scatter passes through, which its encoding must hold as well as its result."""

from __future__ import annotations

import torch

from etnpu.backends.qualcomm.builders.scatter_form import flat_addressing


@torch.no_grad()
def running_extremes(data: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor, reduce: str) -> torch.Tensor:
    """The lowest and highest running sum or product of any slot, with updates applied in order."""
    if not index.numel():
        return data.new_zeros(2)
    stride, offsets = flat_addressing(data.shape, dim, index.shape)
    slots, order = (index.long() * stride + offsets).flatten().sort(stable=True)
    updates = src[tuple(slice(size) for size in index.shape)].flatten()[order].double()
    # A scan within each slot's run of updates, doubling the reach at each step.
    combine = torch.add if reduce == "sum" else torch.mul
    reach = 1
    while (same_slot := slots[reach:] == slots[:-reach]).any():
        updates[reach:] = torch.where(same_slot, combine(updates[:-reach], updates[reach:]), updates[reach:])
        reach *= 2
    return torch.stack(combine(data.flatten()[slots], updates).aminmax()).to(data.dtype)
