"""Hands a program's weights to `ExportedProgram.module()` without a search among sibling modules for each.

torch looks for other calls of the same module, named `layer@1` and so on. Only unflattened programs have them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram

from etnpu.exir.speed.gate import Function, Gate


def assign_along_the_path(
    _is_open: bool, stock: Function, value: Any, module: torch.nn.Module, target: str, *args: Any, **kwargs: Any
) -> None:
    *path, name = target.split(".")
    for step in path:
        if not hasattr(module, step):
            module.add_module(step, torch.nn.Module())
        module = module.get_submodule(step)
    stock(value, module, name, *args, **kwargs)


def unless_unflattened(gate: Gate[bool], stock: Function) -> Function:
    def unlift(program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        names = (*program.state_dict, *program.constants, *dict(program.graph_module.named_modules()))
        with gate.holding(None if any("@" in name for name in names) else True):
            return stock(program, *args, **kwargs)

    return unlift
