"""Makes the random ops of a model draw the same numbers in each run, so that two runs can be compared."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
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
    """Seeds each random op of this thread by its number, and leaves torch's generator as it was."""

    def __init__(self) -> None:
        super().__init__()
        self.sums: list[float] = []  # Of each draw, to tell whether two runs drew alike.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs or {})
        with torch.random.fork_rng(devices=[]):
            seeded = torch.default_generator.manual_seed(len(self.sums)).get_state()
            result = op(*args, **kwargs or {})
            if not torch.equal(seeded, torch.get_rng_state()):
                self.sums.append(float(tree_leaves(result)[-1].sum().real))
            return result


def same_draws(graphs: Iterable[Graph]) -> contextlib.AbstractContextManager[SameDraws | None]:
    """It slows every op, so it is only for graphs that need it."""
    return SameDraws() if any(is_random(node) for graph in graphs for node in graph.nodes) else contextlib.nullcontext()
