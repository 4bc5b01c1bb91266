"""A node's arguments by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.fx import Node

from etnpu._compat.private.torch import schema_of


def arguments(node: Node) -> dict[str, Any]:
    """An ATen or edge node's arguments by schema name, with defaults, however they were passed."""
    schema = schema_of(node.target).arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return {**defaults, **dict(zip(defaults, node.args)), **node.kwargs}


def with_arguments(node: Node, changes: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Its args and kwargs after some changes. Stock reads arguments by position, so all that can be are passed so."""
    given, wanted = {**arguments(node), **changes}, {*changes, *node.kwargs}
    positional = [argument.name for argument in schema_of(node.target).arguments if not argument.kwarg_only]
    count = max([len(node.args), *(at + 1 for at, name in enumerate(positional) if name in wanted)])
    kwargs = {name: value for name, value in given.items() if name in wanted and name not in positional}
    return tuple(given[name] for name in positional[:count]), kwargs
