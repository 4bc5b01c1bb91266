"""Applies and removes the seams of exir and of every backend whose toolchain is present."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import importlib.util
import threading
from collections.abc import Iterator

from etnpu.exir.seam import Seam, SeamError, Undo, apply_all

EXECUTORCH_VERSION = "1.6.0"

# Each table of seams, and a module without which ExecuTorch cannot import that backend.
_TABLES = {
    "etnpu.exir.seams": "executorch.exir",
    "etnpu.backends.qualcomm.seams": "executorch.backends.qualcomm.python.PyQnnManagerAdaptor",
    "etnpu.backends.arm.seams": "tosa_serializer",
}

_lock = threading.RLock()
_undo: Undo | None = None


def install() -> None:
    """Makes ExecuTorch's own entry points use etnpu, until `uninstall()`. A second call does nothing."""
    global _undo
    with _lock:
        if _undo is None:
            _check_version()
            _undo = apply_all(_seams())


def uninstall() -> None:
    """Restores everything that `install()` changed."""
    global _undo
    with _lock:
        if _undo is not None:
            _undo()
            _undo = None


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Installs etnpu for a block, and then leaves it as it was before."""
    with _lock:
        was_installed = _undo is not None
        install()
    try:
        yield
    finally:
        if not was_installed:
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
