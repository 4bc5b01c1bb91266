"""The seeded data that a generated program names."""

from __future__ import annotations

import torch


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def floats(shape: tuple[int, ...], *, seed: int) -> torch.Tensor:
    return torch.randn(shape, generator=_generator(seed)).half().float()


def quarters(shape: tuple[int, ...], *, seed: int) -> torch.Tensor:
    """Floats on a grid, so that a comparison between its points survives 8 bits."""
    return integers(shape, -8, 9, seed=seed) / 4


def integers(
    shape: tuple[int, ...], low: int, high: int, dtype: torch.dtype = torch.int64, *, seed: int
) -> torch.Tensor:
    return torch.randint(low, high, shape, generator=_generator(seed)).to(dtype)


def masks(shape: tuple[int, ...], *, seed: int) -> torch.Tensor:
    return integers(shape, 0, 2, torch.bool, seed=seed)


def distinct(shape: tuple[int, ...], dim: int, bound: int, *, seed: int) -> torch.Tensor:
    """Positions below `bound`, none repeated along `dim`, so that the order of writes does not matter."""
    full = [bound if d == dim else size for d, size in enumerate(shape)]
    return torch.rand(full, generator=_generator(seed)).argsort(dim).narrow(dim, 0, shape[dim]).contiguous()
