"""Keeps a run of a model from changing its inputs and buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def cloned(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, tree)


@contextlib.contextmanager
def restoring(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    saved = [(tensor, tensor.clone()) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, before in saved:
            tensor.data.copy_(before)
