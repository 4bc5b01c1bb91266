"""The figures that stand beside the largest error: SQNR, and for logits, top-1 agreement."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu import _graphs as graphs
from etnpu._judge.scores import Outputs, sqnr
from etnpu._runner import is_real
from etnpu._verify.judge import Judge
from etnpu.exir.graph.kinds import Kind, is_op

aten = torch.ops.aten

Pairs = list[tuple[torch.Tensor, torch.Tensor]]
_SCORING = Kind.MATMUL | Kind.SOFTMAX, aten.linear, aten.addmm, aten._log_softmax, aten.log_softmax
_AFTER_SCORING = Kind.RESHAPE | Kind.SLICE | Kind.COPY | Kind.CAST


def scores(programs: Mapping[str, ExportedProgram], judge: Judge, got: Outputs) -> tuple[float | None, float | None]:
    """Each over all calls, and of the output where it is lowest."""
    by_output: dict[tuple[str, int], Pairs] = defaultdict(list)
    for call, ours, eager in zip(judge.calls, got, judge.wanted):
        for index, pair in enumerate(zip(ours, eager)):
            if judge.scales[call.method][index] and all(map(is_real, pair)) and pair[0].shape == pair[1].shape:
                by_output[call.method, index].append(pair)
    ratios = [
        sqnr([[a] for a, _ in pairs], [[b] for _, b in pairs], [judge.scales[m][at]])
        for (m, at), pairs in by_output.items()
    ]
    logits = [pairs for (m, index), pairs in by_output.items() if _is_logits(graphs.output_nodes(programs[m])[index])]
    return min(ratios, default=None), min(map(_top1, logits), default=None)


def _top1(pairs: Pairs) -> float:
    return float(torch.cat([(got.argmax(-1) == wanted.argmax(-1)).flatten() for got, wanted in pairs]).double().mean())


def _is_logits(node: Any) -> bool:
    """Rows of several values, straight from a matrix product or a softmax."""
    shape = node.meta["val"].shape
    if not 1 <= len(shape) <= 3 or not isinstance(shape[-1], int) or shape[-1] < 2:
        return False
    while isinstance(node, Node):
        if inner := graphs.delegate_result(node):
            node = inner[0]
        elif graphs.is_plumbing(node) or is_op(node, _AFTER_SCORING):
            node = node.args[0]
        else:
            return is_op(node, *_SCORING)
    return False
