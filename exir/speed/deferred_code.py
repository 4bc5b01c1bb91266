"""Generates a graph module's Python code when something reads it, not each time a pass asks.

Pass managers recompile after every pass, and nothing runs the result. Each `GraphModule` has a class of its own,
so a module whose code is pending holds that state there, and still works after the lowering call has ended.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etnpu._compat.private.torch import PyTreeCodeGen, codegen_of, recompile_submodules, set_in_spec, set_out_spec

# What `recompile` produces, and the methods that copy it out of the instance.
_GENERATED = ("forward", "_code", "_lineno_map", "_prologue_start", "__reduce__", "__reduce_package__")


class _PendingCode:
    """Stands in for the `PythonCode` that `recompile` returns."""

    def __init__(self, module: GraphModule, recompile: Callable[[GraphModule], Any]) -> None:
        self._module, self._recompile, self._code = weakref.ref(module), recompile, None

    def generate(self) -> Any:
        module = self._module()
        if self._code is None and module is not None:
            for name in _GENERATED:
                if isinstance(vars(type(module)).get(name), _OnDemand):
                    delattr(type(module), name)
            self._code = self._recompile(module)
        return self._code

    def __getattr__(self, name: str) -> Any:
        return getattr(self.generate(), name)


class _OnDemand:
    def __init__(self, pending: _PendingCode, name: str) -> None:
        self.pending, self.name = pending, name

    def __get__(self, module: GraphModule | None, owner: type) -> Any:
        if self.pending.generate() is None:
            raise AttributeError(self.name)
        return getattr(owner if module is None else module, self.name)


def _pending(module: GraphModule) -> _PendingCode | None:
    forward = vars(type(module)).get("forward")
    return forward.pending if isinstance(forward, _OnDemand) else None


def deferring(stock: Callable[[GraphModule], Any]) -> Callable[[GraphModule], Any]:
    def recompile(module: GraphModule) -> Any:
        own_class = type(module)
        if own_class.recompile is not GraphModule.recompile:  # A subclass with its own idea of when code exists.
            return stock(module)
        if isinstance(codegen_of(module.graph), PyTreeCodeGen):
            layout = codegen_of(module.graph).pytree_info
            set_in_spec(module, layout.in_spec)
            set_out_spec(module, layout.out_spec)
        recompile_submodules(module)
        if pending := _pending(module):
            return pending
        pending = _PendingCode(module, stock)
        for name in _GENERATED:
            if name != "forward":
                vars(module).pop(name, None)
            setattr(own_class, name, _OnDemand(pending, name))
        return pending

    return recompile


def generate_pending_code(*values: Any) -> None:
    """Finishes the modules that a caller gets back: alone, in a program, or in a program manager."""
    for value in values:
        if isinstance(value, ExportedProgram):
            generate_pending_code(value.graph_module)
        elif isinstance(value, dict):
            generate_pending_code(*value.values())
        elif isinstance(value, torch.nn.Module):
            for module in value.modules():
                if isinstance(module, GraphModule) and (pending := _pending(module)):
                    pending.generate()
        elif hasattr(value, "exported_program") and hasattr(value, "methods"):
            generate_pending_code(*map(value.exported_program, value.methods))
