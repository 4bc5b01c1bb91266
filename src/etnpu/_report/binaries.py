"""Which delegates of several methods share one compiled binary, and which weights the file holds twice."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from etnpu.exir.graph.stored import Stored

_LEAST_BYTES = 1024  # Smaller constants are often equal by chance.
_SAMPLED = 64


class Binaries:
    """Is shown the delegates in order."""

    def __init__(self) -> None:
        self._first: list[tuple[bytes, str]] = []
        self._holders: dict[Hashable, str] = {}  # For each weight, the first method that has it.

    def sharing(self, method: str, delegate: LoweredBackendModule) -> dict[str, Any]:
        """As fields of the delegate's record."""
        code = delegate.processed_bytes
        owner = next((name for other, name in self._first if name != method and other == code), None)
        self._first.append((code, method))
        repeated = [
            size for key, size in _weights(delegate.original_module) if self._holders.setdefault(key, method) != method
        ]
        return {"shares_binary_with": owner, "repeated_weight_bytes": 0 if owner else sum(repeated)}


def _weights(program: ExportedProgram) -> Iterator[tuple[Hashable, int]]:
    stored = Stored.of(program)
    for tensor in (
        stored.tensor(node) for node in program.graph.find_nodes(op="placeholder") if stored.is_weight(node)
    ):
        if tensor is not None and tensor.nbytes >= _LEAST_BYTES:
            some = tensor.detach().take(torch.linspace(0, tensor.numel() - 1, _SAMPLED, dtype=torch.float64).long())
            yield (tensor.shape, tensor.dtype, *some.tolist()), tensor.nbytes
