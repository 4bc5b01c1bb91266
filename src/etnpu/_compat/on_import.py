"""Applies seams when their package is first imported, so that a backend that is not used is never loaded."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from etnpu._compat.seam import Undo


def when_imported(package: str, apply: Callable[[], Undo]) -> Undo:
    """Calls `apply` now if `package` is loaded, and otherwise as the last step of its import."""
    if package in sys.modules:
        return apply()
    watcher = _Watcher(package, apply)
    sys.meta_path.insert(0, watcher)
    return watcher.undo


class _Watcher:
    def __init__(self, package: str, apply: Callable[[], Undo]) -> None:
        self._package, self._apply = package, apply
        self._undo: Undo | None = None
        self._is_searching = False

    def find_spec(self, name: str, _path: Any = None, _target: Any = None) -> ModuleSpec | None:
        if name != self._package or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_apply(module: ModuleType) -> None:
            del spec.loader.exec_module
            execute(module)
            if self in sys.meta_path and self._undo is None:
                self._apply_or_forget()

        spec.loader.exec_module = execute_and_apply
        return spec

    def _apply_or_forget(self) -> None:
        """Python forgets a package whose import fails. Its modules must go too, or they could be used unextended."""
        try:
            self._undo = self._apply()
        except BaseException:
            for name in [name for name in sys.modules if name.startswith(f"{self._package}.")]:
                del sys.modules[name]
            raise

    def undo(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
        if self._undo is not None:
            self._undo()
