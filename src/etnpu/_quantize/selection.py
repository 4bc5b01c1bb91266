"""Finds the nodes that a user names by module or by op."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable

from torch.fx import GraphModule, Node

from etnpu._errors import InputError, suggestion
from etnpu.exir.graph.provenance import op_name, origins


def selected(module: GraphModule, patterns: Iterable[str], option: str) -> set[Node]:
    """A pattern is a module's path or class, or an op. A path may leave out its start, and have wildcards."""
    names = {node: _names(node) for node in module.graph.nodes if node.op == "call_function"}
    known = set().union(*names.values())
    found: set[Node] = set()
    for pattern in patterns:
        globs = pattern.lower(), f"*.{pattern.lower()}"
        matches = {name for name in known if any(fnmatch.fnmatchcase(name.lower(), glob) for glob in globs)}
        if not matches:
            raise InputError(f"{option} '{pattern}' names no module or op of the model.{suggestion(pattern, known)}")
        found.update(node for node, own in names.items() if own & matches)
    return found


def module_path(node: Node) -> str:
    """That of the innermost module."""
    return next((path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values())), "")


def _names(node: Node) -> set[str]:
    modules = node.meta.get("nn_module_stack", {}).values()
    ops = [op_name(node.target), *origins(node)]
    without_overloads = (op.rpartition(".")[0].removesuffix("_") for op in ops)
    classes = (getattr(kind, "__name__", str(kind)).rpartition(".")[2] for _, kind in modules)
    return {*(path for path, _ in modules), *classes, *ops, *without_overloads} - {""}
