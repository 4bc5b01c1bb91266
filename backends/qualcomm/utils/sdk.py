"""Finds Qualcomm's libraries with no download: on `LD_LIBRARY_PATH`, under `QNN_SDK_ROOT`, or in Qualcomm's wheel."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch  # noqa: F401  (the QNN libraries segfault when they are loaded before torch)

from etnpu.exir.backend.output import captured

MEASURED_VERSION = "2.51"  # What the rules say of HTP was found with this one.
ROOT_VARIABLE = "QNN_SDK_ROOT"

_HOST_FOLDER = Path("lib", "x86_64-linux-clang")
_HTP = "libQnnHtp.so"
_LIBRARIES = ("libQnnSystem.so", _HTP)
_FOR_SOME_OPTIONS = ("libQnnIr.so", "libQnnSaver.so", "libQnnGpu.so")
_OUR_MARK = "etnpu-qnn-"


def packaged_libraries() -> Path | None:
    spec = importlib.util.find_spec("onnxruntime_qnn")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    return folder if folder and all((folder / name).exists() for name in _LIBRARIES) else None


def ensure_sdk() -> None:
    """Makes the QNN libraries loadable in this process, and gives ExecuTorch a root to read their version from."""
    libraries = load_libraries()
    if _users_root() is not None:
        return
    if libraries is None:
        raise RuntimeError(
            "Qualcomm's QNN libraries were not found. On Linux x86-64 with glibc 2.35 or newer, run "
            "`pip install onnxruntime-qnn==2.7.0`. Elsewhere, install the Qualcomm AI Runtime SDK and set "
            "QNN_SDK_ROOT to it."
        )
    os.environ[ROOT_VARIABLE] = str(_root_for(libraries))


def load_libraries() -> Path | None:
    """Loads them by path, after which ExecuTorch finds them by name. Returns their folder, if there is one."""
    libraries = next((folder for folder in _folders() if os.path.isfile(folder / _HTP)), None)
    if libraries is not None:
        _load(libraries)
    return libraries


def load_for_the_runtime() -> None:
    """For a process that may only run a .pte, and may have no use for QNN at all."""
    with contextlib.suppress(RuntimeError):  # A lowering for Qualcomm raises it again.
        load_libraries()


@functools.cache
def version() -> str:
    """Of the libraries that this process compiles with, such as `2.51.0`."""
    load_libraries()
    adaptor = importlib.import_module("executorch.backends.qualcomm.python.PyQnnManagerAdaptor")
    build = adaptor.GetQnnSdkBuildId(_HTP if os.name == "posix" else "QnnHtp.dll")
    return ".".join(build.removeprefix("v").split(".")[:3])


@functools.cache
def warn_once_unless_measured(found: str) -> None:
    if not f"{found}.".startswith(f"{MEASURED_VERSION}."):
        warnings.warn(
            f"This is QNN {found}, and etnpu's rules for HTP were measured on {MEASURED_VERSION}. Another version may "
            "have other faults, so check the result with etnpu.lower or etnpu.verify.",
            stacklevel=1,
        )


def _users_root() -> str | None:
    """A root of ours may come from a parent process, whose loaded libraries we do not share."""
    root = os.environ.get(ROOT_VARIABLE)
    return None if root is None or Path(root).name.startswith(_OUR_MARK) else root


def _folders() -> Iterator[Path]:
    """In the order of ExecuTorch's own choice. A user who sets a root, even an empty one, never gets the wheel's."""
    yield from (Path(each).absolute() for each in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if each)
    if root := _users_root():
        yield Path(root, _HOST_FOLDER).absolute()
    elif root is None and (packaged := packaged_libraries()):
        yield packaged


@functools.cache
def _load(libraries: Path) -> None:
    for name in (*_LIBRARIES, *_FOR_SOME_OPTIONS):
        try:
            with captured():  # HTP's prints a line of no use.
                ctypes.CDLL(str(libraries / name))
        except OSError as error:
            if name in _LIBRARIES and (libraries / name).exists():
                raise RuntimeError(f"Qualcomm's library {libraries / name} cannot be loaded: {error}") from None


@functools.cache
def _root_for(libraries: Path) -> Path:
    # A folder for each process: none can race with another, and no other user can plant a library in it.
    root = Path(tempfile.mkdtemp(prefix=_OUR_MARK))
    atexit.register(_remove, root, os.getpid())
    (root / _HOST_FOLDER).parent.mkdir()
    (root / _HOST_FOLDER).symlink_to(libraries)
    return root


def _remove(root: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(root, ignore_errors=True)
