"""Opens files of samples without running any code that they hold, and without reading their values yet."""

from __future__ import annotations

import functools
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from etnpu._errors import InputError
from etnpu._files import check_readable, damage, open_archive
from etnpu._samples.npy import StoredArray

_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
_FORMATS = "Save tensors with torch.save or safetensors, or arrays with numpy.save or numpy.savez."
_LABELS = re.compile(r"(^|[\W_])(labels?|targets?|y)($|[\W_\d])")
_OLD_TORCH = b"\x80\x02\x8a\x0a"  # torch.save before it wrote archives


def read_files(path: Path, role: str) -> dict[Path, Any]:
    """The contents of a file, or of each file of samples in a folder and its subfolders."""
    archives = functools.lru_cache(maxsize=2)(zipfile.ZipFile)  # A folder may hold more than can be open at once.
    return {each: _read(each, role, archives) for each in (_files_in(path, role) if path.is_dir() else [path])}


def in_natural_order(name: str) -> list[Any]:
    """A key by which `9.npy` comes before `10.npy`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _files_in(folder: Path, role: str) -> list[Path]:
    try:
        files = sorted(_walk(folder, set()), key=lambda each: [in_natural_order(part) for part in each.parts])
    except OSError as error:
        raise InputError(f"Cannot read the {role} {folder}: {error.strerror}.") from None
    if not files:
        raise InputError(f"The folder {folder} holds no {', '.join(_SUFFIXES)} file. {_FORMATS}")
    if files[1:] and (labels := next((each for each in files if _LABELS.search(each.stem.lower())), None)):
        raise InputError(f"{labels} may hold labels, and each file of a folder is read as inputs. Move or rename it.")
    return files


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Links are followed, each folder once."""
    seen.add(folder.resolve())
    for each in (each for each in folder.iterdir() if each.name[0] != "." and each.name != "__MACOSX"):
        if each.is_dir():
            yield from _walk(each, seen) if each.resolve() not in seen else ()
        elif each.suffix.lower() in _SUFFIXES:
            yield each


def _arrays_in(path: Path) -> Any:
    """`numpy.save` on an open file appends."""
    arrays, size = [StoredArray(lambda: path.open("rb"), path.stat().st_size)], path.stat().st_size
    while arrays[-1].end < size:
        arrays.append(StoredArray(lambda: path.open("rb"), size, arrays[-1].end))
    return arrays if arrays[1:] else arrays[0]


def _read(path: Path, role: str, archives: Callable[[Path], zipfile.ZipFile]) -> Any:
    check_readable(path, f"the {role}")
    read = _reader(path, role, archives)
    try:
        return read()
    except Exception as error:  # The readers raise every type.
        if isinstance(error, pickle.UnpicklingError) or "allow_pickle" in str(error):
            found = re.search(r"GLOBAL ([\w.]+)", str(error))
            what = f"Python objects ({found[1]})" if found else "Python objects"
            raise InputError(f"{path} holds {what}, and loading those could run code. {_FORMATS}") from None
        raise damage(path, error) from None


def _reader(path: Path, role: str, archives: Callable[[Path], zipfile.ZipFile]) -> Callable[[], Any]:
    """By the file's content, whatever its name."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"\x93NUMPY"):
        return lambda: _arrays_in(path)
    if start.startswith(_OLD_TORCH):
        return lambda: torch.load(path, map_location="cpu", weights_only=True)
    if start.startswith(b"PK\x03\x04") or start.startswith(b"PK\x05\x06"):
        return _archive_reader(path, role, archives)
    if start[8:9] == b"{" and start[5:8] == bytes(3):
        return lambda: safetensors.torch.load_file(path)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if start.startswith(b"\x1f\x8b"):
        raise InputError(f"{path} is compressed with gzip. Unpack it first.")
    raise InputError(f"{path} is not a .npy, .npz, .pt or .safetensors file. {_FORMATS}")


def _archive_reader(path: Path, role: str, archives: Callable[[Path], zipfile.ZipFile]) -> Callable[[], Any]:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated: the end of the archive is missing. Copy or save it again.")
    with open_archive(path) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}

    def array(name: str) -> StoredArray:
        return StoredArray(lambda: archives(path).open(name), sizes[name])

    if all(name.endswith(".npy") for name in sizes):
        return lambda: {name.removesuffix(".npy"): array(name) for name in sizes}
    names = {name.rpartition("/")[2] for name in sizes}
    if "data.pkl" not in names or "constants.pkl" in names:
        raise InputError(f"{path} is a model or another kind of archive, not {role}. {_FORMATS}")
    return lambda: torch.load(path, map_location="cpu", weights_only=True, mmap=True)
