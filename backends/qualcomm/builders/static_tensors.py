"""Prepares a constant's values for QNN."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from etnpu._compat.private.torch import FakeTensor
from etnpu.exir.graph.encoding import FOLDED, Encoding


def contiguous_and_in_range(define: Callable[..., Any]) -> Callable[..., Any]:
    """Extends `NodeVisitor.define_tensor`, which copies memory as it lies, and wraps a value that has no code."""

    @functools.wraps(define)
    def define_tensor(
        self: Any, tensor_source_node: Any, target_build_node: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(tensor, FakeTensor):
            encoding = Encoding.of_notes(tensor_source_node.meta.get(FOLDED))
            tensor = tensor.clamp(*encoding.range) if encoding and tensor.dtype == torch.float32 else tensor
            tensor = tensor.contiguous()
        return define(self, tensor_source_node, target_build_node, tensor, *args, **kwargs)

    return define_tensor
