"""The names of a program's outputs, and the choice among them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch.export import ExportedProgram

from etnpu._compat.private.torch import TreeSpec
from etnpu._errors import InputError


def output_names(program: ExportedProgram, count: int | None = None) -> list[str]:
    """Such as `logits` or `heads.0`. An output that no key or field holds has its position."""
    spec, count = program.call_spec.out_spec, len(program.graph_signature.user_outputs) if count is None else count
    if spec is None or spec.num_leaves != count:
        return list(map(str, range(count)))
    return [".".join(path) if not all(map(str.isdigit, path)) else str(at) for at, path in enumerate(_paths(spec))]


def _paths(spec: TreeSpec) -> Iterator[tuple[str, ...]]:
    if spec.is_leaf():
        yield ()
        return
    keys: Any = getattr(spec.context, "_fields", spec.context)
    keys = keys[0] if isinstance(keys, list | tuple) and keys and isinstance(keys[0], list) else keys  # of a dataclass
    is_named = isinstance(keys, list | tuple) and len(keys) == spec.num_children
    for key, child in zip(keys if is_named else itertools.count(), spec.children()):
        yield from ((str(key), *path) for path in _paths(child))


def chosen_outputs(
    programs: Mapping[str, ExportedProgram], wanted: Collection[int | str]
) -> dict[str, set[int] | None]:
    """By method, the positions that `checked_outputs` means. A method that has none of them is checked whole."""
    names = {method: output_names(program) for method, program in programs.items()}
    chosen: dict[str, set[int]] = {method: set() for method in programs}
    for given in map(str, [wanted] if isinstance(wanted, int | str) else wanted):
        found = [
            (m, at)
            for m in names
            for at, name in enumerate(names[m])
            if given == str(at) or f"{name}.".startswith(f"{given}.")
        ]
        if not found:
            known = dict.fromkeys(itertools.chain(*names.values()))
            raise InputError(f"`checked_outputs`: the model has no output '{given}'. It has {', '.join(known)}.")
        for method, at in found:
            chosen[method].add(at)
    return {method: each or None for method, each in chosen.items()}
