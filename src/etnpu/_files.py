"""Reads a file only if it is whole, and writes one so that an existing one stays intact until the new one is."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from etnpu._errors import InputError, brief, is_lack_of_memory


def check_readable(path: str | os.PathLike[str], role: str) -> None:
    if _is_stream(path):
        raise InputError(f"Cannot read {role} {path}: it must be a file, not a pipe.")
    try:
        with open(path, "rb") as file:
            if not file.read(1):
                raise InputError(f"Cannot read {role} {path}: the file is empty.")
    except OSError as error:
        raise InputError(f"Cannot read {role} {path}: {error.strerror}.") from None


def open_archive(path: str | os.PathLike[str]) -> zipfile.ZipFile:
    """Checks every checksum first, which torch does not: a damaged weight would load as a wrong one."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch can be told to write no checksums, and then writes zeros.
            damaged = archive.testzip() if any(member.CRC for member in archive.infolist()) else None
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError, ValueError) as error:
        raise damage(path, error) from None
    if damaged:
        raise InputError(f"{path} is damaged: the checksum of {damaged} is wrong. Copy or save it again.")
    return zipfile.ZipFile(path)


def damage(path: str | os.PathLike[str], error: Exception) -> Exception:
    """What to raise when a reader has failed."""
    if is_lack_of_memory(error):
        return MemoryError(f"There is not enough memory to read {path}.")
    return InputError(f"{path} is truncated or damaged ({brief(error)}). Copy or save it again.")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty file beside `path`, which takes its place if the block ends without an error."""
    target = Path(os.path.realpath(path))  # Writes through a symlink, as open() does.
    if _is_stream(path):
        yield Path(path)
        return
    draft = _draft_for(path, target)
    try:
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raises the OSError that `replacing` would start with."""
    if not _is_stream(path):
        _draft_for(path, Path(os.path.realpath(path))).unlink()


def _is_stream(path: str | os.PathLike[str]) -> bool:
    """Such as /dev/null, which must be written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _draft_for(path: str | os.PathLike[str], target: Path) -> Path:
    code = None
    if target.is_dir() or os.fspath(path).endswith(os.sep):
        code = errno.EISDIR
    elif target.exists() and not os.access(target, os.W_OK):
        code = errno.EACCES
    if code is not None:
        raise OSError(code, os.strerror(code), os.fspath(path))
    draft = target.with_name(f".etnpu-{secrets.token_hex(4)}.tmp")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    return draft
