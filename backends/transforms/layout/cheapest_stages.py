"""Splits one transposition into those that a backend runs most cheaply."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Callable, Iterator

from etnpu.backends.transforms.layout.dim_maps import Dims
from etnpu.backends.transforms.layout.rearrangement import CACHE_SIZE, Transposition

MOST_DIMS = 6  # The search may visit every order of them.

Price = Callable[[Transposition], int]


@functools.lru_cache(CACHE_SIZE)
def cheapest_stages(whole: Transposition, price: Price) -> tuple[Transposition, ...]:
    """The shortest path over orders of dims. A step swaps two neighbouring stretches of dims, or does all the rest."""
    if len(whole.sizes) > MOST_DIMS:
        return (whole,)
    queue: list[tuple[int, int, Dims, tuple[Transposition, ...]]] = [(0, 0, tuple(range(len(whole.sizes))), ())]
    done = set()
    while True:
        cost, count, order, stages = heapq.heappop(queue)
        if order == whole.order:
            return stages
        if order in done:
            continue
        done.add(order)
        shape = tuple(whole.sizes[dim] for dim in order)
        for moves in (tuple(map(order.index, whole.order)), *_swaps(len(order))):
            reached = tuple(order[at] for at in moves)
            if reached not in done and (stage := Transposition.of(shape, moves)):
                heapq.heappush(queue, (cost + price(stage), count + 1, reached, (*stages, stage)))


def _swaps(rank: int) -> Iterator[Dims]:
    for first, second, end in itertools.combinations(range(rank + 1), 3):
        yield (*range(first), *range(second, end), *range(first, second), *range(end, rank))
