"""Turns `full_like` of a static shape into `full`, so that no delegate is passed a tensor only for its shape."""

from __future__ import annotations

from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import GraphModule

from etnpu.backends.transforms.rewrite.emitter import Emitter

_aten = exir_ops.edge.aten


def detach_full_like(graph_module: GraphModule) -> bool:
    """Runs on edge graphs, where `zeros_like`, `ones_like` and `fill` have all become `full_like`."""
    fills = graph_module.graph.find_nodes(op="call_function", target=_aten.full_like.default)
    static = [fill for fill in fills if all(isinstance(size, int) for size in fill.meta["val"].shape)]
    for fill in static:
        emit, value = Emitter(fill), fill.meta["val"]
        emit.replace_with(emit(_aten.full.default, list(value.shape), fill.args[1], dtype=value.dtype))
    if static:
        graph_module.graph.eliminate_dead_code()
    return bool(static)
