"""Makes the random ops of a model draw the same numbers in each run, so that two runs can be compared."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.fx import Graph, Node

from etnpu._compat.private.torch import TorchDispatchMode, tree_leaves
from etnpu.exir.graph.op import Op


def is_random(node: Node) -> bool:
    op = Op(node)
    if not op.aten or torch.Tag.nondeterministic_seeded not in op.aten.tags:
        return False
    switches = (op[name] for name in ("train", "training", "dropout_p", "dropout") if name in op)
    return all(each is None or each for each in switches) and op.get("p") != 0


def after_random_ops(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        if is_random(node) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


class SameDraws(TorchDispatchMode):
    """Seeds each random op of this thread by its number, and leaves torch's generator as it was.

    `sums` gets the sum of each draw, which tells whether two runs drew alike.
    """

    def __init__(self, sums: list[float] | None = None) -> None:
        super().__init__()
        self._count, self._sums = 0, [] if sums is None else sums

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs or {})
        with torch.random.fork_rng(devices=[]):
            seeded = torch.default_generator.manual_seed(self._count).get_state()
            result = op(*args, **kwargs or {})
            if not torch.equal(seeded, torch.get_rng_state()):
                self._count += 1
                self._sums.append(float(tree_leaves(result)[-1].sum().real))
            return result


def same_draws(graph: Graph | None, sums: list[float] | None = None) -> contextlib.AbstractContextManager[Any]:
    """It slows every op, so it is only for a graph that needs it."""
    return SameDraws(sums) if graph and any(map(is_random, graph.nodes)) else contextlib.nullcontext()
