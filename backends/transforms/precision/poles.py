"""Notes how close calibration came to each function's pole, which a symmetric or a coarse encoding does not show."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etnpu.exir.graph.kinds import is_op
from etnpu.exir.graph.provenance import get_note, set_note

aten = torch.ops.aten

WITH_POLES = aten.log, aten.log1p, aten.log10, aten.atanh, aten.reciprocal, aten.rsqrt
_SEEN = "etnpu_seen_operands"


def noting_seen_operands(convert: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """Extends the step of `convert_pt2e` that turns observers into Q and DQ nodes."""

    @functools.wraps(convert)
    def notes_first(model: GraphModule, *args: Any, **kwargs: Any) -> GraphModule:
        for node in model.graph.nodes:
            if is_op(node, *WITH_POLES) and node.args[0].op == "call_module":
                called = model.get_submodule(node.args[0].target)
                observer: Any = getattr(called, "activation_post_process", called)  # Training wraps it.
                if hasattr(observer, "min_val") and observer.min_val.numel() == 1:
                    ends = [float(observer.min_val), float(observer.max_val)]
                    set_note(node, _SEEN, ends if all(map(math.isfinite, ends)) else None)
        return convert(model, *args, **kwargs)

    return notes_first


def seen_operands(node: Node) -> tuple[float, float]:
    """The least and the most. They are unbounded for a model that was converted without etnpu."""
    low, high = get_note(node, _SEEN) or (-math.inf, math.inf)
    return low, high
