"""Keeps a run of a model from changing its inputs and its state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from etnpu._compat.private.torch import buffers_of, tree_map_only


def cloned(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, tree)


@contextlib.contextmanager
def restoring(tensors: Iterable[torch.Tensor]) -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether any of the tensors has changed so far."""
    saved = [(tensor, tensor.clone()) for tensor in tensors]
    try:
        yield lambda: not all(_is_same(tensor, before) for tensor, before in saved)
    finally:
        for tensor, before in saved:
            if not _is_same(tensor, before):
                tensor.data.copy_(before)


@contextlib.contextmanager
def keeping(models: Iterable[torch.nn.Module]) -> Iterator[Callable[[], bool]]:
    """`restoring` for all the state of some models: buffers and plain attributes, written to or assigned anew."""
    modules = {id(module): module for model in models for module in model.modules()}.values()
    tables: list[tuple[dict[str, Any], dict[str, Any]]]
    tables = [(table, dict(table)) for module in modules for table in (vars(module), buffers_of(module))]
    tensors = {id(value): value for _, saved in tables for value in saved.values() if type(value) is torch.Tensor}

    def is_reassigned() -> bool:
        return any(table.get(k) is not v for table, saved in tables for k, v in saved.items() if id(v) in tensors)

    try:
        with restoring(tensors.values()) as is_written:
            yield lambda: is_reassigned() or is_written()
    finally:
        for table, saved in tables:
            table.clear()
            table.update(saved)


def _is_same(tensor: torch.Tensor, before: torch.Tensor) -> bool:
    if tensor.layout != torch.strided:
        return True
    return torch.equal(tensor, before) or bool(((tensor == before) | (tensor.isnan() & before.isnan())).all())
