"""Views of a tensor around one dim. They keep a formula's pieces within four dims, whatever the op's rank."""

from __future__ import annotations

import math

from torch import Tensor


def around(x: Tensor, dim: int) -> Tensor:
    """As (everything before `dim`, `dim`, everything after it)."""
    shape = x.shape or (1,)
    dim %= len(shape)
    return x.reshape(math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))


def rows(x: Tensor, dim: int) -> Tensor:
    """As a matrix with a row for each line along `dim`."""
    framed = around(x, dim)
    return (framed if framed.shape[2] == 1 else framed.transpose(1, 2)).reshape(-1, framed.shape[1])


def from_rows(matrix: Tensor, like: Tensor, dim: int) -> Tensor:
    """Undoes `rows(like, dim)`. The rows may have changed their length."""
    shape = list(like.shape or (1,))
    dim %= len(shape)
    shape[dim], inner = matrix.shape[1], math.prod(shape[dim + 1 :])
    return (matrix if inner == 1 else matrix.reshape(-1, inner, shape[dim]).transpose(1, 2)).reshape(shape)
