"""Finds, among the arrays of one sample, the one for each of a program's inputs. Raises ValueError for a misfit."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from etnpu._compat.private.torch import tree_is_leaf, tree_leaves
from etnpu._inputs import describe_input
from etnpu._report.wording import count
from etnpu._samples.files import in_natural_order
from etnpu._samples.npy import StoredArray

Array = torch.Tensor | np.ndarray | StoredArray
_NAMES_SHOWN = 8


class _Leaf(NamedTuple):
    value: Any
    path: tuple[Any, ...]  # Indices, and a dict's keys as strings.

    @property
    def names(self) -> set[str]:
        """`batch_mask` and `mask` for `batch["mask"]`, and none for a value that no dict holds."""
        starts = (at for at, key in enumerate(self.path) if isinstance(key, str))
        return {"_".join(map(str, self.path[at:])).lower() for at in starts}


class Matcher:
    def __init__(self, arguments: Any) -> None:
        """`arguments` are the `(args, kwargs)` of a call, with each tensor's placeholder in its place."""
        leaves = list(_leaves(arguments, Node))
        self._names = {leaf.value: {leaf.value.name.lower(), *leaf.names} for leaf in leaves}
        self._slots: list[Node] = sorted(self._names)

    def entries(self, data: Any) -> list[Any]:
        """Splits a collection of samples. For a model with several inputs, a list of bare tensors is one for each."""
        if isinstance(data, Mapping):
            numbered = self._numbered(data)
            return [data] if numbered is None else self.entries(numbered)
        if not isinstance(data, list | tuple):
            return [data]
        is_one_entry = any(isinstance(item, Array) for item in data) if len(self._slots) > 1 else _is_labelled(data)
        return [data] if is_one_entry else list(data)

    def assign(self, entry: Any) -> dict[Node, Array]:
        """By name where the values have names, and otherwise by position. A label at the end is left out."""
        leaves = list(_leaves(entry, Array))
        if len(leaves) == len(self._slots) == 1:
            return {self._slots[0]: leaves[0].value}
        taken = self._by_name(leaves)
        waiting = [slot for slot in self._slots if slot not in taken]
        spare = [at for at in range(len(leaves)) if at not in taken.values()]
        used, extra = spare[: len(waiting)], spare[len(waiting) :]
        wanted = "; ".join(map(describe_input, self._slots))
        if any(leaves[at].names for at in used) or (len(used) < len(waiting) and taken):
            names = [max(leaf.names, key=len) for leaf in leaves if leaf.names]
            found = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if names[_NAMES_SHOWN:] else "")
            raise ValueError(f"it has the names ({found}), and the model takes ({wanted})")
        if len(used) < len(waiting) or len({leaves[at].path[0] for at in extra if not leaves[at].names}) > 1:
            takes = len(self._slots)
            raise ValueError(f"a sample has {count(len(leaves), 'tensor')}, and the model takes {takes} ({wanted})")
        taken.update(zip(waiting, used))
        return {slot: leaves[taken[slot]].value for slot in self._slots}

    def _by_name(self, leaves: Sequence[_Leaf]) -> dict[Node, int]:
        """The longest names pair off first, so that `a["x"]` and `b["x"]` are told apart wherever they can be."""
        places: dict[str, list[int]] = {}
        for at, leaf in enumerate(leaves):
            for name in leaf.names:
                places.setdefault(name, []).append(at)
        pairs = ((name, slot) for slot in self._slots for name in self._names[slot])
        taken: dict[Node, int] = {}
        for name, slot in sorted(pairs, key=lambda pair: -len(pair[0])):
            free = [at for at in places.get(name, ()) if at not in taken.values()]
            if free and slot not in taken:
                taken[slot] = free[0]
        return taken

    def _numbered(self, data: Mapping[Any, Any]) -> list[Any] | None:
        """The values in order, if the keys only count them, as `arr_0` and `arr_1` from `numpy.savez` do."""
        keys = {str(key).lower(): key for key in data}
        stems = {found and found[1] for found in (re.fullmatch(r"(\D*)\d+", key) for key in keys)}
        if len(stems) != 1 or None in stems or any(names & keys.keys() for names in self._names.values()):
            return None
        return [data[keys[key]] for key in sorted(keys, key=in_natural_order)]


def _is_labelled(data: Sequence[Any]) -> bool:
    """Whether these are all inputs and all their labels, and not two samples."""
    if len(data) != 2 or not all(isinstance(item, Array) for item in data):
        return False
    inputs, labels = (tuple(item.shape) for item in data)
    return len(labels) == 1 < len(inputs) and labels[0] == inputs[0]


def _leaves(tree: Any, kind: Any, path: tuple[Any, ...] = ()) -> Iterator[_Leaf]:
    """torch's own flattening takes a mapping of an unknown class, such as a tokenizer's result, for one value."""
    if isinstance(tree, kind):
        yield _Leaf(tree, path)
    elif isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from _leaves(value, kind, (*path, str(key)))
    elif isinstance(tree, list | tuple):
        for index, value in enumerate(tree):
            yield from _leaves(value, kind, (*path, index))
    elif tree is not None and not tree_is_leaf(tree):  # such as a registered dataclass
        yield from _leaves(tree_leaves(tree), kind, path)
