"""Checks values against the inputs that a program was exported with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.private.torch import tree_flatten_spec, tree_leaves
from etnpu._errors import InputError
from etnpu.exir.graph.stored import user_inputs

Sample = tuple[tuple, dict[str, Any]]


class Call(NamedTuple):
    method: str
    args: tuple
    kwargs: dict[str, Any]


def call(method: str, /, *args: Any, **kwargs: Any) -> Call:
    """One call of a method, as an example or a sample for `etnpu.lower`."""
    return Call(method, args, kwargs)


class Resumed(tuple):
    """A `Sample` that starts from `state`, by name, and not from what the samples before it have left."""

    state: Mapping[str, torch.Tensor]

    @classmethod
    def of(cls, sample: Sample, state: Mapping[str, torch.Tensor]) -> Any:
        resumed = cls(sample)
        resumed.state = state
        return resumed


def flat_inputs(program: ExportedProgram, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """The values in the order of the program's inputs. Raises InputError for any that the program does not take."""
    spec = program.call_spec.in_spec
    names = spec.child(1).context if spec is not None else list(kwargs)
    if sorted(names) != sorted(kwargs):
        raise InputError(f"The program takes the keyword arguments {sorted(names)}, and got {sorted(kwargs)}.")
    values = tree_leaves((args, [kwargs[name] for name in names]))
    if spec is not None and len(values) == spec.num_leaves and len(args) == spec.child(0).num_children:
        try:
            values = tree_flatten_spec((args, kwargs), spec)  # It matches the items of a dict by key.
        except KeyError as error:
            raise InputError(f"The program takes a dict with the key {error}, which the inputs lack.") from None
    check_inputs(program, user_inputs(program), values)
    return values


def check_inputs(program: ExportedProgram, slots: Sequence[Node], values: Sequence[Any]) -> None:
    if len(values) != len(slots):
        wanted = ", ".join(map(describe_input, slots))
        raise InputError(
            f"The program takes {len(slots)} input{'s' * (len(slots) != 1)} ({wanted}), and got {len(values)}."
        )
    for slot, value in zip(slots, values):
        if not _fits(program, slot.meta.get("val"), value):
            raise InputError(
                f"Input '{slot.name}' must be {describe_value(slot.meta.get('val'))}, and got {describe_value(value)}."
            )


def describe_input(slot: Node) -> str:
    return f"{slot.name}: {describe_value(slot.meta.get('val'))}"


def fits_shape(program: ExportedProgram, slot: torch.Tensor, shape: Sequence[int]) -> bool:
    return len(shape) == slot.dim() and all(_fits_size(program, *pair) for pair in zip(slot.shape, shape))


def _fits(program: ExportedProgram, slot: Any, value: Any) -> bool:
    if isinstance(slot, torch.Tensor):
        return isinstance(value, torch.Tensor) and value.dtype == slot.dtype and fits_shape(program, slot, value.shape)
    if isinstance(value, torch.Tensor):
        return False
    return _fits_size(program, slot, value) if isinstance(slot, torch.SymInt) else value == slot


def _fits_size(program: ExportedProgram, wanted: Any, size: int) -> bool:
    if not isinstance(wanted, torch.SymInt) or wanted.node.expr.is_number:
        return size == int(wanted)
    allowed = program.range_constraints.get(wanted.node.expr)
    # Export raises a lower bound of 0 or 1 to 2 for its own reasoning, and still takes the smaller sizes.
    return allowed is None or bool((allowed.lower <= 2 or allowed.lower <= size) and size <= allowed.upper)


def describe_value(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value) if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
