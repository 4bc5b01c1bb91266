"""Keeps the large tensors that a lowering derives from a model's weights in files, which the system can page out."""

from __future__ import annotations

import ctypes
import tempfile

import torch

_LEAST_BYTES = 2**22


def mapped(tensor: torch.Tensor) -> torch.Tensor:
    """The same values. The file has no name, and goes with the last view of the result."""
    if tensor.nbytes < _LEAST_BYTES or tensor.dtype != torch.float32 or not tensor.is_contiguous():
        return tensor
    with tempfile.NamedTemporaryFile(prefix="etnpu-") as file:
        file.write(tensor.detach().numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=False, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def return_freed_memory() -> None:
    """glibc keeps what calibration has freed, and the compiler's child would then need its own on top."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
