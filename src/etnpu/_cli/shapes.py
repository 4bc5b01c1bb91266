"""Makes the inputs of the methods that `--shapes` asks for, from the example in the model's file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from etnpu._compat.private.torch import tree_unflatten
from etnpu._errors import InputError
from etnpu._inputs import Call, Sample, describe_input, fits_shape, flat_inputs
from etnpu.exir.graph.stored import user_inputs

Shapes = Sequence[tuple[int, ...]]


def examples_for(program: ExportedProgram, methods: Sequence[tuple[str, Shapes]]) -> dict[str, Call]:
    names = [name for name, _ in methods]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"`shapes` names the method '{twice[0]}' twice.")
    if program.example_inputs is None:
        raise InputError("`shapes` needs the example inputs that torch.export keeps, and this file has none.")
    return {name: Call(name, *_example(program, name, shapes)) for name, shapes in methods}


def _example(program: ExportedProgram, name: str, shapes: Shapes) -> Sample:
    values: dict[Any, Any] = dict(zip(user_inputs(program), flat_inputs(program, *program.example_inputs)))
    slots = [slot for slot, value in values.items() if isinstance(value, torch.Tensor)]
    if len(shapes) != len(slots) or not all(fits_shape(program, s.meta["val"], each) for s, each in zip(slots, shapes)):
        bounds = (f"{size} from {each.lower} to {each.upper}" for size, each in program.range_constraints.items())
        limits = ", ".join(bounds).replace("int_oo", "any size")
        raise InputError(
            f"The `shapes` of '{name}' do not fit the model. It takes {', '.join(map(describe_input, slots))}, "
            + (f"with {limits}." if limits else "and has no dynamic dim. Export it with dynamic_shapes.")
        )
    values.update({slot: resized(values[slot], shape) for slot, shape in zip(slots, shapes)})
    return tree_unflatten(values.values(), program.call_spec.in_spec)


def resized(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The example cut or repeated, so that it holds only values that the model takes. Positions count on."""
    for dim, size in enumerate(shape):
        is_index = example.dtype in (torch.int32, torch.int64)
        counts = is_index and example.shape[dim] > 1 and bool((example.diff(dim=dim) == 1).all())
        if size != example.shape[dim]:
            example = example.index_select(dim, torch.arange(size) % (1 if counts else example.shape[dim]))
            if counts:
                example = example + torch.arange(size, dtype=example.dtype).view(-1, *[1] * (len(shape) - dim - 1))
    return example
