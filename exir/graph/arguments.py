"""A node's arguments by name."""

from __future__ import annotations

from typing import Any

from torch.fx import Node


def arguments(node: Node) -> dict[str, Any]:
    """An ATen or edge node's arguments by schema name, with defaults, however they were passed."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in schema}
    return {**defaults, **dict(zip(defaults, node.args)), **node.kwargs}
