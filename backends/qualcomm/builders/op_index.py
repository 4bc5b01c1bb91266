"""Indexing, for the one form that a Gather computes."""

from __future__ import annotations

import warnings
from typing import Any

from torch.fx import Node

from etnpu.backends.transforms.flatten_index import is_single_lookup


def refusing_several_indices(builder: Any) -> type:
    """Refuses what `FlattenIndex` could not rewrite, where stock would ignore every index but the last."""

    class Index(builder):
        def define_node(self, node: Node, nodes_to_wrappers: dict) -> Any:
            if is_single_lookup(node):
                return super().define_node(node, nodes_to_wrappers)
            warnings.warn("HTP looks up by one tensor of positions, and these indices cannot be merged", stacklevel=1)
            return None

    return Index
