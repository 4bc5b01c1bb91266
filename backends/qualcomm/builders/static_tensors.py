"""QNN copies a constant's memory as it lies, so one that is not contiguous would arrive transposed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import FakeTensor


def in_memory_order(define: Callable[..., Any]) -> Callable[..., Any]:
    """Extends `NodeVisitor.define_tensor`."""

    @functools.wraps(define)
    def define_tensor(
        self: Any, tensor_source_node: Any, target_build_node: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        tensor = tensor if isinstance(tensor, FakeTensor) else tensor.contiguous()
        return define(self, tensor_source_node, target_build_node, tensor, *args, **kwargs)

    return define_tensor
