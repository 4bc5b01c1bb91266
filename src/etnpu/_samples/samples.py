"""The calls of a program that a file, a folder or an iterable holds the inputs of."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.private.torch import tree_leaves, tree_unflatten
from etnpu._errors import InputError
from etnpu._inputs import Sample, flat_inputs
from etnpu._samples.files import read_files
from etnpu._samples.matching import Array, Matcher
from etnpu._samples.rows import Cut, cuts
from etnpu._state import cloned
from etnpu.exir.graph.stored import user_inputs

MOST_ITEMS, MOST_BYTES = 100_000, 2**32


def samples_for(program: ExportedProgram, data: Any, role: str = "sample data") -> Sequence[Sample]:
    """Checks all samples now. Those of a file are then read again one at a time, when they are asked for."""
    if data is None:
        return []
    if isinstance(data, str | os.PathLike):
        sources = {f" in {path}": content for path, content in read_files(Path(data), role).items()}
    elif isinstance(data, Array | Mapping | list | tuple):
        sources = {"": data}
    elif isinstance(data, Iterable) or hasattr(data, "__getitem__"):
        sources = {"": _listed(data, role)}
    else:
        raise InputError(f"The {role} must be an iterable of samples or a path, not a {type(data).__name__}.")
    samples = _Samples(program)
    for place, content in sources.items():
        try:
            samples.add(content, is_file=bool(place))
        except ValueError as error:
            raise InputError(f"The {role}{place} does not fit the model: {error}.") from None
    return samples


def _listed(data: Any, role: str) -> list[Any]:
    entries, size = [], 0
    for entry in data:
        entries.append(cloned(entry))  # A generator may fill one tensor again and again.
        size += sum(
            getattr(each, "nbytes", 0) for each in tree_leaves(dict(entry) if isinstance(entry, Mapping) else entry)
        )
        if len(entries) > MOST_ITEMS or (size > MOST_BYTES and not isinstance(data, Sized)):
            raise InputError(
                f"The {role} has not ended after {MOST_ITEMS:,} items or {MOST_BYTES >> 30} GiB, the limit for "
                "an iterable. A few hundred samples are enough: cut it with itertools.islice."
            )
    return entries


class _Samples(Sequence[Sample]):
    def __init__(self, program: ExportedProgram) -> None:
        self._program, self._slots = program, user_inputs(program)
        self._matcher = Matcher(self._arguments({slot: slot for slot in self._slots if _is_tensor(slot)}))
        self._calls: list[dict[Node, Cut]] = []
        examples = flat_inputs(program, *program.example_inputs) if _has_examples(program) else []
        self._masks = {slot for slot, x in zip(self._slots, examples) if _is_float(x) and x.isneginf().any()}

    def __len__(self) -> int:
        return len(self._calls)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        return self._arguments({slot: cut.read(slot) for slot, cut in self._calls[index].items()})

    def add(self, data: Any, *, is_file: bool) -> None:
        before, entries = len(self), self._matcher.entries(data)
        if is_file and len(entries) == 2 and all(isinstance(each, Array) for each in entries):
            entries = self._without_targets(entries, are_batches=isinstance(data, list))
        for entry in entries:
            columns = {slot: cuts(array, slot, self._program) for slot, array in self._matcher.assign(entry).items()}
            if len({len(column) for column in columns.values()}) > 1:
                counts = ", ".join(f"{len(column)} of '{slot.name}'" for slot, column in columns.items())
                raise ValueError(f"the inputs have different numbers of samples: {counts}")
            for row in zip(*columns.values()):
                self._calls.append(dict(zip(columns, row)))
                for slot, cut in self._calls[-1].items():
                    self._check_finite(slot, cut.read(slot), len(self) - before)
        if len(self) == before:
            raise ValueError("it holds no samples")

    def _without_targets(self, pair: list[Array], *, are_batches: bool) -> list[Array]:
        """Two arrays for one input may be two samples, or all inputs and all their targets."""
        (slot,) = filter(_is_tensor, self._slots)
        if pair[0].shape[:1] != pair[1].shape[:1]:
            return pair
        calls = len(cuts(pair[0], slot, self._program))
        try:
            cuts(pair[1], slot, self._program)[0].read(slot)
        except ValueError:
            return pair[:1]
        if are_batches and calls == 1:
            return pair
        raise ValueError(
            "it holds two arrays that both fit, and the second may be targets. Save the inputs alone, as one array"
        )

    def _check_finite(self, slot: Node, value: torch.Tensor, number: int) -> None:
        """One infinity would make a range of no use. A mask is known by having them in the example input too."""
        if _is_float(value) and not (value.isfinite() | (value.isneginf() & (slot in self._masks))).all():
            what = "NaN" if value.isnan().any() else f"infinity, or a value too large for {value.dtype}"
            raise ValueError(f"the values for '{slot.name}' include {what}, in sample {number:,}")

    def _arguments(self, tensors: Mapping[Node, Any]) -> Sample:
        """Inputs other than tensors keep the values that they were exported with."""
        values = [tensors[slot] if slot in tensors else _exported_value(slot) for slot in self._slots]
        return tree_unflatten(values, self._program.call_spec.in_spec)


def _has_examples(program: ExportedProgram) -> bool:
    return program.dialect != "EDGE" and program.example_inputs is not None


def _is_tensor(slot: Node) -> bool:
    return isinstance(slot.meta.get("val"), torch.Tensor)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _exported_value(slot: Node) -> Any:
    value = slot.meta.get("val")
    return value.node.hint if isinstance(value, torch.SymInt) else value
