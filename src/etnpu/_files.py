"""Writes a file so that an existing one stays intact until the new one is whole."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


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
