"""How many bits each cache gets. All methods that share one must agree."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from torch.fx import GraphModule

from etnpu._report.records import Quantization
from etnpu.backends.transforms.attention.caches import CACHE_BITS, find_caches
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.provenance import get_note

_MOST_NOISE = 0.2  # The share of the noise that 8-bit caches may make together, which is about a decibel.
_HARMLESS_DB = 33  # Noise this far below the outputs is allowed whatever its share.


def cache_names(modules: Iterable[GraphModule]) -> list[str]:
    """The state that some method attends to, and with which none computes otherwise."""
    attended, others = set[str](), set[str]()
    for module in modules:
        caches, stored = {each.state: each for each in find_caches(module)}, stored_values(module)
        attended.update(str(node.target) for node, each in caches.items() if each.products)
        others.update(str(node.target) for node in module.graph.nodes if stored.is_state(node) and node not in caches)
    return sorted(attended - others)


def harmful_caches(module: GraphModule, analysis: Quantization) -> set[str]:
    """The fewest caches that need 16 bits, so that the rest add little to the noise."""
    noise = {op.name: op.noise for op in analysis.ops}
    narrow = (each for each in find_caches(module) if get_note(each.state, CACHE_BITS) == 8)
    shares = sorted((sum(noise.get(node.name, 0) for node in each.members), str(each.state.target)) for each in narrow)
    totals = itertools.accumulate(share for share, _ in shares)
    allowed = max(_MOST_NOISE, 10 ** (min(analysis.sqnr or 0, 200) / 10 - _HARMLESS_DB / 10))
    return {name for (_, name), total in zip(shares, totals) if total > allowed}
