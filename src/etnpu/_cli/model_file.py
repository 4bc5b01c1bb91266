"""Loads a .pt2, and says what a file is when it is something else."""

from __future__ import annotations

import contextlib
import importlib
import re
import zipfile

from torch.export import ExportedProgram

from etnpu._compat.private.torch import load_pt2
from etnpu._errors import InputError, brief, is_lack_of_memory
from etnpu._files import open_archive

_HOW = "Make one with torch.export.save(torch.export.export(model, inputs), 'model.pt2')."
_GRAPH = re.compile(r"[^/]+/models/[^/]+\.json")
# A container class in the calling convention, which is stored as JSON inside JSON.
_CONTAINER = re.compile(rb'\\"type\\": \\"([\w.]+)\.\w+\\"')


def load_model(path: str) -> ExportedProgram:
    if not zipfile.is_zipfile(path):
        raise InputError(_what_it_is(path))
    with open_archive(path) as archive:
        names = archive.namelist()
        graphs = [name for name in names if _GRAPH.fullmatch(name)]
        if not graphs:
            raise InputError(f"{path} is {_archive_kind(names)}, not an exported program. {_HOW}")
        if len(graphs) > 1:
            raise InputError(f"{path} holds {len(graphs)} programs. Save one alone, or lower them from Python.")
        _import_containers(archive.read(graphs[0]))
    try:
        with open(path, "rb") as file:  # By name, torch would insist on the extension.
            (program,) = load_pt2(file).exported_programs.values()
    except Exception as error:  # The deserializer raises every type.
        if is_lack_of_memory(error):
            raise
        raise InputError(
            f"Cannot load {path}: {brief(error.__cause__ or error).rstrip('.')}. Export it with this version of "
            "torch. If it has custom ops or classes, lower it from a script that imports them."
        ) from error
    return program


def _what_it_is(path: str) -> str:
    with open(path, "rb") as file:
        start = file.read(64)
    if b"PK\x03\x04".startswith(start[:4]):
        return f"{path} is truncated: the end of the archive is missing. Copy or save it again."
    if start[4:6] == b"ET":
        return f"{path} is a .pte, which is lowered already. Give the .pt2 that it was made from."
    if start.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`."
    if start.startswith(b"\x1f\x8b"):
        return f"{path} is compressed with gzip. Unpack it first."
    return f"{path} is not an exported program (.pt2). {_HOW}"


def _archive_kind(names: list[str]) -> str:
    for ending, kind in (
        ("/constants.pkl", "a TorchScript module"),
        ("/data.pkl", "a checkpoint from torch.save"),
        (".npy", "a NumPy archive"),
        (".pt2", "a zip archive with a .pt2 inside"),
        ("serialized_exported_program.json", "in the format of torch 2.7 or older"),
    ):
        if any(name.endswith(ending) for name in names):
            return kind
    return "a zip archive"


def _import_containers(graph: bytes) -> None:
    """Classes such as transformers' model outputs are registered with torch only when their module is imported."""
    for module in set(_CONTAINER.findall(graph)):
        with contextlib.suppress(ImportError, ValueError, TypeError):  # Loading then names the class that is missing.
            importlib.import_module(module.decode())
