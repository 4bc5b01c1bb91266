"""Stock's `RemoveRedundancy`, for an edge graph without dim order ops too, as ExecuTorch's Llama export makes."""

from __future__ import annotations

from etnpu._compat.private.exir import exir_ops
from etnpu._compat.private.qualcomm import stock


class RemoveRedundancy(stock.RemoveRedundancy):
    def __init__(self, quantization_capture: bool = False) -> None:
        super().__init__(quantization_capture)
        self.redundant_ops_general[exir_ops.edge.aten.clone.default] = self._default_condition
