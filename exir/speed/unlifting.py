"""Hands a program's weights to `ExportedProgram.module()` without a search among sibling modules for each.

torch looks for other calls of the same module, named `layer@1` and so on. Only unflattened programs have them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from etnpu._compat.seam import Seam, applied

_UNLIFT = "torch.export._unlift"


def _along_the_path(stock: Callable[..., None]) -> Callable[..., None]:
    def assign(value: Any, module: torch.nn.Module, target: str, *args: Any, **kwargs: Any) -> None:
        *path, name = target.split(".")
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = module.get_submodule(step)
        stock(value, module, name, *args, **kwargs)

    return assign


def _unless_unflattened(stock: Callable[..., Any]) -> Callable[..., Any]:
    def unlift(program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        names = (*program.state_dict, *program.constants, *dict(program.graph_module.named_modules()))
        seams = [] if any("@" in name for name in names) else [Seam(f"{_UNLIFT}:_assign_attr", _along_the_path)]
        with applied(seams):
            return stock(program, *args, **kwargs)

    return unlift


def direct_unlifting() -> contextlib.AbstractContextManager[None]:
    return applied([Seam(f"{_UNLIFT}:_unlift_exported_program_lifted_states", _unless_unflattened)])
