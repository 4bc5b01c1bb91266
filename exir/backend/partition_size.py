"""Cuts a partition that is too large for its compiler into runs of consecutive nodes.

No path leaves a partition and comes back, so runs in an order of execution make no cycle either.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection

import torch
from torch.fx import Node


def split_oversized(partition: list[Node], most_nodes: int, constants: Collection[Node]) -> list[list[Node]]:
    """Pieces of about equal size, each cut where the fewest tensors cross. `partition` is in graph order.

    Neither a tuple nor one of `constants` crosses a cut. Where that leaves no place for one, a piece stays larger.
    """
    pieces = math.ceil(len(partition) / most_nodes)
    if pieces <= 1:
        return [partition]
    partition = _constants_beside_users(partition, constants)
    crossing = _crossing(partition, constants)
    size = len(partition) // pieces
    cuts = [0]
    for even_cut in range(size, size * pieces, size):
        nearby = range(even_cut - size // 8, even_cut + size // 8 + 1)
        # With nothing crossing, the rest might have no runtime input.
        if allowed := [cut for cut in nearby if 0 < crossing[cut] < len(partition)]:
            cuts.append(min(allowed, key=crossing.__getitem__))
    return [partition[start:end] for start, end in itertools.pairwise([*cuts, len(partition)])]


def _constants_beside_users(partition: list[Node], constants: Collection[Node]) -> list[Node]:
    """Quantized graphs dequantize all weights first."""
    place = {node: index for index, node in enumerate(partition)}
    for node in reversed(partition):
        if node in constants:
            place[node] = min((place[user] for user in node.users if user in place), default=place[node])
    return sorted(partition, key=place.__getitem__)


def _crossing(partition: list[Node], constants: Collection[Node]) -> list[int]:
    """How many values a cut before each node would pass on. One that must not cross counts as the whole partition."""
    position = {node: index for index, node in enumerate(partition)}
    change = [0] * (len(partition) + 1)
    for index, node in enumerate(partition):
        last_use = max((position[user] for user in node.users if user in position), default=index)
        weight = 1 if isinstance(node.meta.get("val"), torch.Tensor) and node not in constants else len(partition)
        change[index + 1] += weight
        change[last_use + 1] -= weight
    return list(itertools.accumulate(change))
