"""Gives a tensor one encoding in all the methods of a model, which covers what each of them has seen."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from networkx.utils import UnionFind
from torchao.quantization.pt2e import MinMaxObserver

from etnpu._quantize.graph import Observed
from etnpu._quantize.selection import module_path
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.provenance import source_line


def share_ranges(methods: Iterable[Observed]) -> None:
    """Their graphs may differ, so a tensor is known by the op, module and source line that make it, or by its name."""
    found: dict[Hashable, list[Any]] = collections.defaultdict(list)
    for method in methods:
        for tensor, observer in _activations(method):
            found[tensor].append(observer)
    groups = UnionFind()
    for observers in found.values():
        groups.union(*observers)
    for group in groups.to_sets():
        low, high = min(each.min_val for each in group), max(each.max_val for each in group)
        for observer in group:
            observer.min_val, observer.max_val = low.clone(), high.clone()


def _activations(method: Observed) -> Iterator[tuple[Hashable, Any]]:
    stored, calls = stored_values(method.annotated), collections.Counter[Hashable]()
    tensors: dict[str, Hashable] = {}
    for node in method.annotated.graph.nodes:
        if not stored.is_weight(node):
            site = (node.target, module_path(node), source_line(node)) if node.op == "call_function" else node.target
            calls[site] += node.op == "call_function"
            tensors[node.name] = site, calls[site]
    for (name, _reader), observer in method.observers.items():
        if name in tensors and _has_one_range(observer):
            yield (tensors[name], observer.quant_min, observer.quant_max), observer


def _has_one_range(observer: Any) -> bool:
    """That of masked scores is not what it has seen, but is worked out from the mask's stand-in."""
    is_plain = isinstance(observer, MinMaxObserver) and not hasattr(observer, "ordinary_extremes")
    return is_plain and observer.min_val.dim() == 0 and bool(torch.isfinite(observer.max_val - observer.min_val))
