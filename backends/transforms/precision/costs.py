"""Rough cycles, by which a search ranks mixes of formats before it compiles any."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import torch
from executorch.exir.sym_util import eval_upper_bound

from etnpu.backends.transforms.precision.formats import Format
from etnpu.exir.graph.kinds import Kind, names_of
from etnpu.exir.graph.op import Op

Rates = tuple[float, float, float]  # For 8-bit activations, 16-bit activations and floats.

_PER_OP = 100
_PER_TABLE_BYTE = 0.02  # A table costs no cycles. This price makes the smaller file win where the noise allows.
_FAMILIES = {
    **dict.fromkeys(names_of(Kind.MATMUL), "matmul"),
    **dict.fromkeys(("layer_norm", "rms_norm", "group_norm", "instance_norm"), "norm"),
    **dict.fromkeys((*names_of(Kind.SOFTMAX), "log_softmax"), "softmax"),
    **dict.fromkeys(("add", "sub", "mul", "where", "relu", "hardtanh", "clamp"), "arithmetic"),
    **dict.fromkeys((*names_of(Kind.MOVE), "embedding", "index_select", "cat", "getitem"), "movement"),
}


@dataclasses.dataclass(frozen=True)
class CostModel:
    per_product: Rates
    per_weight: Rates
    per_element: Mapping[str, Rates]  # of the result, by the op's family
    per_converted_element: float

    def of_op(self, op: Op, chosen: Format) -> float:
        column, name, elements = (8, 16, None).index(chosen.activation_bits), op.base_name, _elements(op)
        is_layer = name == "linear" or name.startswith("conv")
        family = "layer" if is_layer else _FAMILIES.get(name, "other")
        cycles = _PER_OP + elements * self.per_element[family][column]
        if is_layer:
            weight = op.operand("weight")
            cycles += math.prod(_sizes(weight)[1:]) * elements * self.per_product[column]
            cycles += _elements(weight) * self.per_weight[column]
        elif family == "matmul":
            cycles += _sizes(op.source)[-1] * elements * self.per_product[column]
        elif name in ("embedding", "index_select") and op.source.is_weight:
            cycles += _elements(op.source) * (1 if column == 0 else 2) * _PER_TABLE_BYTE
        return cycles

    def of_conversion(self, op: Op) -> float:
        return _PER_OP + _elements(op) * self.per_converted_element


def _sizes(op: Op) -> list[int]:
    """A size that has no bound counts as one."""
    sizes = map(eval_upper_bound, op.shape) if isinstance(op.value, torch.Tensor) else ()
    return [size if isinstance(size, int) else 1 for size in sizes]


def _elements(op: Op) -> int:
    return math.prod(_sizes(op))
