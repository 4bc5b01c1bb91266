"""Applies and removes the seams of exir and of every backend whose toolchain is present."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import importlib.metadata
import importlib.util
import threading
from collections.abc import Iterator

from etnpu._compat.seam import Seam, SeamError, Undo, apply_all
from etnpu.exir.program import options

EXECUTORCH_VERSION = "1.6.0"

# Each table of seams, and a module without which ExecuTorch cannot import that backend.
_TABLES = {
    "etnpu._compat.executorch_1_6.exir": "executorch.exir",
    "etnpu._compat.executorch_1_6.qualcomm": "executorch.backends.qualcomm.python.PyQnnManagerAdaptor",
    "etnpu._compat.executorch_1_6.qualcomm_entry_points": "executorch.backends.qualcomm.python.PyQnnManagerAdaptor",
    "etnpu._compat.executorch_1_6.arm": "tosa_serializer",
}

_lock = threading.RLock()
_undo: Undo | None = None


def install(*, fold_constants: bool | None = None) -> None:
    """Makes ExecuTorch's own entry points use etnpu, until `uninstall()`.

    Constants are folded unless `fold_constants` is False. A second call changes only the options that it names.
    """
    global _undo
    if not isinstance(fold_constants, bool | None):
        raise TypeError(f"fold_constants must be True or False, not {fold_constants!r}. Nothing was changed.")
    with _lock:
        if _undo is None:
            _check_version()
            _undo = apply_all(_seams())
        if fold_constants is not None:
            options.put_in_force(dataclasses.replace(options.current(), fold_constants=fold_constants))


def uninstall() -> None:
    """Restores everything that `install()` changed."""
    global _undo
    with _lock:
        if _undo is not None:
            _undo()
            _undo = None
            options.put_in_force(options.Options())


@contextlib.contextmanager
def installed(*, fold_constants: bool | None = None) -> Iterator[None]:
    """Installs etnpu for a block, and then leaves it and its options as they were before."""
    with _lock:
        was_installed, was_folding = _undo is not None, options.current().fold_constants
        install(fold_constants=fold_constants)
    try:
        yield
    finally:
        if was_installed:
            install(fold_constants=was_folding)
        else:
            uninstall()


def _check_version() -> None:
    found = importlib.metadata.version("executorch")
    if found.partition("+")[0] != EXECUTORCH_VERSION:
        raise SeamError(
            f"etnpu extends ExecuTorch {EXECUTORCH_VERSION}, but {found} is installed. Nothing was changed. "
            f"Run `pip install executorch=={EXECUTORCH_VERSION}`."
        )


def _seams() -> list[Seam]:
    tables = [table for table, needed in _TABLES.items() if _is_present(needed)]
    return [seam for table in tables for seam in importlib.import_module(table).SEAMS]


def _is_present(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False
