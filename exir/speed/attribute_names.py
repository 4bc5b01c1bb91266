"""Finds a module's next free `prefix0`, `prefix1`, ... from where the last search ended, not from zero."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable

import torch

from etnpu._compat.seam import Seam, applied


def resumed_name_search(importers: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    """`importers` are the Python modules whose `get_new_attr_name_with_prefix` to replace."""
    reached: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, int]] = weakref.WeakKeyDictionary()

    def namer(prefix: str) -> Callable[[torch.nn.Module], str]:
        stem = prefix.replace(".", "_")

        def free_name(module: torch.nn.Module) -> str:
            numbers = reached.setdefault(module, {})
            while hasattr(module, name := f"{stem}{numbers.setdefault(stem, 0)}"):
                numbers[stem] += 1
            return name

        return free_name

    return applied([Seam(f"{importer}:get_new_attr_name_with_prefix", lambda _stock: namer) for importer in importers])
