"""The affine map between a tensor's real values and its quantized codes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from etnpu.exir.graph.kinds import Kind, is_dequantize, is_op, is_quantize

FP16_MAX = torch.finfo(torch.float16).max

# Where a backend that deletes Q and DQ nodes keeps their arguments, by name.
FOLDED = "quant_attrs"
# On a tensor that enters or leaves such a backend's delegates as codes, whatever type the graph gives it.
CROSSES_AS_CODES = "q_tensor_io"
_FIELDS = ("scale", "zero_point", "quant_min", "quant_max", "dtype")


@dataclasses.dataclass(frozen=True)
class Encoding:
    """One scale and zero point for a whole tensor, both known when lowering."""

    scale: float
    zero_point: int
    lowest: int
    highest: int
    dtype: torch.dtype | None = dataclasses.field(default=None, compare=False)  # of the codes
    folded: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False)  # The notes that it came from.

    @classmethod
    def of(cls, node: Node) -> Encoding | None:
        """That of a Q, a DQ, a tensor that only equal Qs read, or a tensor whose Q has been folded."""
        if notes := node.meta.get(FOLDED):
            return cls.of_notes(notes)
        if is_quantize(node) or is_dequantize(node):
            return cls._of_fields({**dict(zip(_FIELDS, node.args[1:])), **node.kwargs})
        found = {cls.of(user) if is_quantize(user) else None for user in node.users}
        return found.pop() if len(found) == 1 else None

    @classmethod
    def of_notes(cls, notes: Mapping[str, Any] | None) -> Encoding | None:
        return cls._of_fields(notes, notes) if notes else None

    @classmethod
    def _of_fields(cls, given: Mapping[str, Any], folded: Mapping[str, Any] | None = None) -> Encoding | None:
        scale, zero_point, lowest, highest, dtype = map(given.get, _FIELDS)
        if not all(isinstance(number, int | float) for number in (scale, zero_point, lowest, highest)):
            return None
        return cls(scale, zero_point, lowest, highest, dtype, folded)  # type: ignore[arg-type]

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What a Q or a DQ takes after its tensor."""
        return self.scale, self.zero_point, self.lowest, self.highest, self.dtype

    @property
    def bits(self) -> int:
        return (self.highest - self.lowest).bit_length()

    @property
    def range(self) -> tuple[float, float]:
        """The values of the lowest and the highest code."""
        return (self.lowest - self.zero_point) * self.scale, (self.highest - self.zero_point) * self.scale

    def covers(self, value: float) -> bool:
        return self.lowest <= round(value / self.scale) + self.zero_point <= self.highest

    def saturate(self, value: float) -> float:
        low, high = self.range
        return min(max(value, low), high)

    def spanning(self, low: float, high: float) -> Encoding:
        """The same codes, for a range that reaches from `low` to `high` and holds zero."""
        low, high = min(low, 0), max(high, 0)
        scale = (high - low) / (self.highest - self.lowest) or 1.0
        return dataclasses.replace(self, scale=scale, zero_point=self.lowest - round(low / scale), folded=None)

    def negated(self) -> Encoding:
        return dataclasses.replace(self, zero_point=self.lowest + self.highest - self.zero_point, folded=None)

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        """The nearest codes, as floats."""
        return (torch.round(values / self.scale) + self.zero_point).clamp(self.lowest, self.highest)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return (codes.to(torch.float32) - self.zero_point) * self.scale

    def round(self, values: torch.Tensor) -> torch.Tensor:
        """The nearest values that have a code."""
        return self.decode(self.encode(values)).to(values.dtype)


def is_quantized(node: Node) -> bool:
    """Whether a float tensor stands for codes, in an encoding of any kind."""
    return bool(node.meta.get(FOLDED)) or is_op(node, Kind.DEQUANTIZE) or Encoding.of(node) is not None
