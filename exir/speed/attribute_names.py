"""Finds a module's next free `prefix0`, `prefix1`, ... from where the last search ended, not from zero."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch


class ResumedNames:
    def __init__(self) -> None:
        self._reached: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, int]] = weakref.WeakKeyDictionary()

    def namer(self, prefix: str) -> Callable[[torch.nn.Module], str]:
        """Takes the place of `get_new_attr_name_with_prefix`."""
        stem = prefix.replace(".", "_")

        def free_name(module: torch.nn.Module) -> str:
            numbers = self._reached.setdefault(module, {})
            while hasattr(module, name := f"{stem}{numbers.setdefault(stem, 0)}"):
                numbers[stem] += 1
            return name

        return free_name
