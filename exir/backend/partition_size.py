"""Cuts a partition that is too large for its compiler into runs of consecutive nodes.

No path leaves a partition and comes back, so runs in an order of execution make no cycle either.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Node

from etnpu.exir.graph.op import is_static

_FORBIDDEN = 2**62


def split_oversized(
    partition: list[Node], most: int, constants: Collection[Node], size_of: Callable[[Node], int] = lambda _: 1
) -> list[list[Node]]:
    """Pieces of about equal size, each cut where the fewest bytes cross. `partition` is in graph order.

    Neither a tuple nor one of `constants` crosses a cut. Where that leaves no place for one, a piece stays larger.
    """
    pieces = math.ceil(sum(map(size_of, partition)) / most)
    if pieces <= 1:
        return [partition]
    partition = _constants_beside_users(partition, constants)
    crossing, before = _crossing(partition, constants), [0, *itertools.accumulate(map(size_of, partition))]
    # With nothing crossing, the rest might have no runtime input.
    places = [cut for cut in range(1, len(partition)) if 0 < crossing[cut] < _FORBIDDEN]
    size, cuts = before[-1] / pieces, [0]
    for even in (size * number for number in range(1, pieces)):
        distances = {cut: abs(before[cut] - even) for cut in places if before[cuts[-1]] < before[cut] < before[-1]}
        reach = max(size / 8, min(distances.values(), default=0))
        if nearby := [cut for cut, distance in distances.items() if distance <= reach]:
            cuts.append(min(nearby, key=crossing.__getitem__))
    return [partition[start:end] for start, end in itertools.pairwise([*cuts, len(partition)])]


def _constants_beside_users(partition: list[Node], constants: Collection[Node]) -> list[Node]:
    """Quantized graphs dequantize all weights first."""
    place = {node: index for index, node in enumerate(partition)}
    for node in reversed(partition):
        if node in constants:
            place[node] = min((place[user] for user in node.users if user in place), default=place[node])
    return sorted(partition, key=place.__getitem__)


def _crossing(partition: list[Node], constants: Collection[Node]) -> list[int]:
    """How many bytes a cut before each node would pass on."""
    position = {node: index for index, node in enumerate(partition)}
    change = [0] * (len(partition) + 1)
    for index, node in enumerate(partition):
        last_use = max((position[user] for user in node.users if user in position), default=index)
        value: Any = node.meta.get("val")
        is_free = isinstance(value, torch.Tensor) and node not in constants
        weight = (value.nbytes if is_free and is_static(value) else 0) + (1 if is_free else _FORBIDDEN)
        change[index + 1] += weight
        change[last_use + 1] -= weight
    return list(itertools.accumulate(change))
