"""Cuts an array into the values of one input for successive calls. Raises ValueError for a misfit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._inputs import describe_input, describe_value, fits_shape
from etnpu._samples.matching import Array


@dataclass(frozen=True)
class Cut:
    """Rows of an array that may still be in its file."""

    array: Array
    rows: Any
    shape: tuple[int, ...]

    def read(self, slot: Node) -> torch.Tensor:
        value = _converted(self.array[self.rows], slot)
        if value.numel() == np.prod(self.shape):
            return value.reshape(self.shape)
        value = value.reshape(-1, *self.shape[1:])  # A short batch is filled with its own rows, so no range changes.
        return value[torch.arange(self.shape[0]) % len(value)]


def cuts(array: Array, slot: Node, program: ExportedProgram) -> list[Cut]:
    """Takes one call's value, those stacked on a new first axis, or any number of rows of its batch."""
    example, shape = slot.meta["val"], tuple(array.shape)
    if getattr(array, "layout", torch.strided) != torch.strided:
        raise ValueError(f"the value for '{slot.name}' is not a plain tensor of numbers")
    if fits_shape(program, example, shape):
        return [Cut(array, ..., shape)]
    if shape and fits_shape(program, example, shape[1:]):
        return [Cut(array, slice(at, at + 1), shape[1:]) for at in range(shape[0])]
    size = example.shape[0] if example.dim() else 0
    batch: Any = size.node.hint if isinstance(size, torch.SymInt) else size
    if batch and shape and fits_shape(program, example, full := (batch, *shape[1:])):
        parts = {at: (min(batch, shape[0] - at), *shape[1:]) for at in range(0, shape[0], batch)}
        return [
            Cut(array, slice(at, at + batch), part if fits_shape(program, example, part) else full)
            for at, part in parts.items()
        ]
    if batch and fits_shape(program, example, (batch, *shape)):
        return [Cut(array, ..., (batch, *shape))]
    found = f"{str(array.dtype).removeprefix('torch.')}{list(shape)}"
    raise ValueError(f"it has {found}, and the model takes {describe_input(slot)}, or a stack of those")


def _converted(value: Any, slot: Node) -> torch.Tensor:
    """Changes the width of a number but never its kind: integer pixels are not the floats that a model takes."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    if not isinstance(value, torch.Tensor) or value.is_quantized:
        raise ValueError(f"the value for '{slot.name}' is not a plain tensor of numbers")
    dtype = slot.meta["val"].dtype
    if value.is_floating_point() != dtype.is_floating_point or value.is_complex() != dtype.is_complex:
        raise ValueError(
            f"it has {describe_value(value)}, and the model takes {describe_input(slot)}. "
            "Preprocess the data as the model's real inputs are"
        )
    converted = value.detach().to("cpu", dtype)
    if not dtype.is_floating_point and not torch.equal(converted.to(value.device, value.dtype), value):
        raise ValueError(f"the values for '{slot.name}' are out of range for {describe_input(slot)}")
    return converted
