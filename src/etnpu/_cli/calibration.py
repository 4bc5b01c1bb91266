"""Reads sample inputs from .npy, .npz and .pt files, without running any code that they hold."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_unflatten

from etnpu._cli.errors import CommandError, brief
from etnpu._cli.model_file import open_archive
from etnpu._inputs import describe_input, describe_value, fits_shape, user_inputs
from etnpu._report.wording import count

Sample = tuple[tuple, dict[str, Any]]
_FORMATS = "Save tensors with torch.save, or arrays with numpy.save or numpy.savez."


def load_samples(path: str, program: ExportedProgram) -> list[Sample]:
    """The arguments for one call of the model after another."""
    slots = user_inputs(program)
    tensor_slots = [slot for slot in slots if isinstance(slot.meta.get("val"), torch.Tensor)]
    data = _read(path)
    samples = []
    try:
        for entry in _entries(data, len(tensor_slots)):
            columns = [_split(_converted(value, slot), slot, program) for slot, value in _assign(entry, tensor_slots)]
            if len({len(column) for column in columns}) > 1:
                counts = ", ".join(f"{len(column)} of '{slot.name}'" for slot, column in zip(tensor_slots, columns))
                raise ValueError(f"the inputs have different numbers of samples: {counts}")
            samples += [dict(zip(tensor_slots, row)) for row in zip(*columns)]
        if not samples:
            raise ValueError("it holds no samples")
    except ValueError as error:
        raise CommandError(f"The calibration data in {path} does not fit the model: {error}.") from None
    # Inputs other than tensors keep the values that they were exported with.
    fixed = {slot: _exported_value(slot) for slot in slots if slot not in tensor_slots}
    return [tree_unflatten([(fixed | sample)[slot] for slot in slots], program.call_spec.in_spec) for sample in samples]


def _exported_value(slot: Node) -> Any:
    value = slot.meta.get("val")
    return value.node.hint if isinstance(value, torch.SymInt) else value


def _read(path: str) -> Any:
    with open(path, "rb") as file:
        start = file.read(8)
    is_numpy = start.startswith(b"\x93NUMPY")
    if start.startswith(b"PK"):
        if not zipfile.is_zipfile(path):
            raise CommandError(f"{path} is truncated: the end of the archive is missing. Copy or save it again.")
        with open_archive(path) as archive:
            names = archive.namelist()
        is_numpy = all(name.endswith(".npy") for name in names)
        if not is_numpy and (not _has(names, "/data.pkl") or _has(names, "/constants.pkl")):
            raise CommandError(f"{path} is a model or another kind of archive, not calibration data. {_FORMATS}")
    elif not is_numpy and not start.startswith(b"\x80\x02\x8a\x0a"):  # torch.save before it wrote archives
        raise CommandError(f"{path} is not a .npy, .npz or .pt file. {_FORMATS}")
    try:
        with open(path, "rb") as file:
            if not is_numpy:
                return torch.load(file, map_location="cpu", weights_only=True)
            arrays = np.load(file, allow_pickle=False)
            return arrays if isinstance(arrays, np.ndarray) else dict(arrays)
    except Exception as error:  # The readers raise every type.
        if isinstance(error, pickle.UnpicklingError) or "allow_pickle" in str(error):
            found = re.search(r"GLOBAL ([\w.]+)", str(error))
            what = f"Python objects ({found[1]})" if found else "Python objects"
            raise CommandError(f"{path} holds {what}, and loading those could run code. {_FORMATS}") from None
        raise CommandError(f"{path} is truncated or damaged ({brief(error)}). Copy or save it again.") from None


def _has(names: list[str], ending: str) -> bool:
    return any(name.endswith(ending) for name in names)


def _entries(data: Any, input_count: int) -> list[Any]:
    """Splits a list of samples. For a model with several inputs, a list of bare tensors is one for each input."""
    if isinstance(data, Mapping) and input_count == 1 and all(re.fullmatch(r"arr_\d+", str(key)) for key in data):
        return list(data.values())  # numpy.savez(path, *samples)
    if not isinstance(data, list | tuple):
        return [data]
    if input_count > 1 and any(isinstance(item, torch.Tensor) for item in data):
        return [data]
    return list(data)


def _assign(entry: Any, slots: list[Node]) -> list[tuple[Node, Any]]:
    """Pairs each input with its value, by name where the values have names."""
    wanted = "; ".join(map(describe_input, slots))
    if isinstance(entry, Mapping) and not len(entry) == len(slots) == 1:
        by_name = {str(key).lower(): value for key, value in entry.items()}
        for names in ([slot.name.lower() for slot in slots], [f"arr_{index}" for index in range(len(slots))]):
            if by_name.keys() >= set(names):
                return [(slot, by_name[name]) for slot, name in zip(slots, names)]
        found = ", ".join(map(str, list(entry)[:8])) + (", ..." if len(entry) > 8 else "")
        raise ValueError(f"it has the names ({found}), and the model takes ({wanted})")
    values = [leaf for leaf in tree_leaves(entry) if isinstance(leaf, torch.Tensor | np.ndarray)]
    if len(values) != len(slots):
        raise ValueError(f"a sample has {count(len(values), 'tensor')}, and the model takes {len(slots)} ({wanted})")
    return list(zip(slots, values))


def _converted(value: Any, slot: Node) -> torch.Tensor:
    """Changes the width of a number but never its kind: integer pixels are not the floats that a model takes."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C", copy=False))
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_quantized:
        raise ValueError(f"the value for '{slot.name}' is not a plain tensor of numbers")
    dtype = slot.meta["val"].dtype
    converted = value.detach().to(dtype)
    if value.is_floating_point() != dtype.is_floating_point or value.is_complex() != dtype.is_complex:
        raise ValueError(
            f"it has {describe_value(value)}, and the model takes {describe_input(slot)}. "
            "Preprocess the data as the model's real inputs are"
        )
    if dtype.is_floating_point and converted.isnan().any():
        raise ValueError(f"the values for '{slot.name}' include NaN")
    if not dtype.is_floating_point and not torch.equal(converted.to(value.dtype), value):
        raise ValueError(f"the values for '{slot.name}' are out of range for {describe_input(slot)}")
    return converted


def _split(tensor: torch.Tensor, slot: Node, program: ExportedProgram) -> list[torch.Tensor]:
    """Takes one sample, samples stacked on a new first axis, or batches joined along the first axis."""
    example = slot.meta["val"]
    if fits_shape(program, example, tensor.shape):
        return [tensor]
    if tensor.dim() and fits_shape(program, example, tensor.shape[1:]):
        return list(tensor)
    if tensor.dim() and example.dim():
        size = example.shape[0]
        batch: Any = size.node.hint if isinstance(size, torch.SymInt) else size
        if batch and fits_shape(program, example, (batch, *tensor.shape[1:])):
            if len(tensor) % batch and not isinstance(size, torch.SymInt):
                raise ValueError(f"its {len(tensor)} rows for '{slot.name}' do not make whole batches of {batch}")
            return list(tensor.split(batch)) if len(tensor) else []
    raise ValueError(
        f"it has {describe_value(tensor)}, and the model takes {describe_input(slot)}, or a stack of those"
    )
