"""Finds Qualcomm's libraries with no download: the user's `QNN_SDK_ROOT`, or Qualcomm's own wheel."""

from __future__ import annotations

import atexit
import ctypes
import functools
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch  # noqa: F401  (the QNN libraries segfault when they are loaded before torch)

_HOST_FOLDER = Path("lib", "x86_64-linux-clang")
_LIBRARIES = ("libQnnSystem.so", "libQnnHtp.so")
_PACKAGED_MARK = "etnpu-qnn-"


def packaged_libraries() -> Path | None:
    spec = importlib.util.find_spec("onnxruntime_qnn")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    return folder if folder and all((folder / name).exists() for name in _LIBRARIES) else None


def ensure_sdk() -> None:
    """Makes the QNN libraries loadable in this process. A `QNN_SDK_ROOT` that the user set wins."""
    root = os.environ.get("QNN_SDK_ROOT")
    # A root of ours may come from a parent process, whose loaded libraries we do not share.
    if root is not None and not Path(root).name.startswith(_PACKAGED_MARK):
        return
    libraries = packaged_libraries()
    if libraries is None:
        raise RuntimeError(
            "Qualcomm's QNN libraries were not found. On Linux x86-64, run `pip install onnxruntime-qnn==2.7.0`. "
            "Elsewhere, install the Qualcomm AI Runtime SDK and set QNN_SDK_ROOT to it."
        )
    os.environ["QNN_SDK_ROOT"] = str(_load(libraries))


@functools.cache
def _load(libraries: Path) -> Path:
    """Loads the libraries, so that ExecuTorch finds them by name, and returns an SDK-shaped root for them."""
    for name in _LIBRARIES:
        ctypes.CDLL(str(libraries / name))
    # A folder for each process: none can race with another, and no other user can plant a library in it.
    root = Path(tempfile.mkdtemp(prefix=_PACKAGED_MARK))
    atexit.register(_remove, root, os.getpid())
    (root / _HOST_FOLDER).parent.mkdir()
    (root / _HOST_FOLDER).symlink_to(libraries)
    return root


def _remove(root: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(root, ignore_errors=True)


def with_packaged_sdk(stock_setup: Callable[[], None]) -> Callable[[], None]:
    def setup() -> None:
        ensure_sdk()
        stock_setup()

    return setup
