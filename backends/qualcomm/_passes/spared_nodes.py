"""Keeps from stock's passes the forms of an op that they abort on or get wrong.

A spared ATen op gets exir's ordinary decomposition. A spared edge op stays on the CPU.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Iterable
from typing import Any

import torch
from executorch.backends.qualcomm.builders.node_visitor import dq_ops
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import Graph, GraphModule, Node

from etnpu.backends.transforms.pass_hooks import Call
from etnpu.backends.transforms.rewrite.emitter import arguments
from etnpu.exir.backend.reasons import Cause, Reason, pin_to_cpu
from etnpu.exir.program.weights import weight_predicate

aten = torch.ops.aten

_COMPUTED_WEIGHT = Reason(Cause.SHAPE, "QNN takes a 1-d or a dilated transposed convolution only with a stored weight")


def sparing(find: Callable[[Any, Graph], Iterable[Node]]) -> Callable[[Call], Call]:
    """Extends a pass's `call`, so that it does not recognize the nodes that `find` gives."""

    def extend(stock: Call) -> Call:
        def call(stock_pass: Any, graph_module: GraphModule) -> Any:
            targets = {node: node.target for node in find(stock_pass, graph_module.graph)}
            for node in targets:
                node.target = _spared
            try:
                return stock(stock_pass, graph_module)
            finally:
                for node, target in targets.items():
                    node.target = target
                if targets:
                    graph_module.recompile()

        return call

    return extend


def _spared(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("a spared node was run before it got its op back")


def _calls(graph: Graph, *ops: Any) -> list[tuple[Node, dict[str, Any]]]:
    return [(node, arguments(node)) for op in ops for node in graph.find_nodes(op="call_function", target=op)]


def other_distances(_: Any, graph: Graph) -> list[Node]:
    ops = aten.cdist.default, aten._cdist_forward.default, aten.pdist.default, aten._pdist_forward.default
    return [node for node, named in _calls(graph, *ops, exir_ops.edge.aten._pdist_forward.default) if named["p"] != 2]


def unbatched_3d_pads(_: Any, graph: Graph) -> list[Node]:
    pads = _calls(graph, aten.pad.default)
    return [node for node, named in pads if len(named["pad"]) == 6 and node.meta["val"].dim() != 5]


def other_norms(_: Any, graph: Graph) -> list[Node]:
    """Stock divides by the order, ignores `dtype`, and flattens what `keepdim` should keep."""
    norms = _calls(graph, aten.linalg_vector_norm.default)
    return [n for n, named in norms if named["ord"] == 0 or named["dtype"] or (named["keepdim"] and not named["dim"])]


def partial_windows(_: Any, graph: Graph) -> list[Node]:
    """`DecomposeColIm` takes windows that do not overlap for a tiling, even where pixels are left over."""
    found = []
    for node, named in _calls(graph, exir_ops.edge.aten.im2col.default):
        dims = zip(named["self"].meta["val"].shape[-2:], named["kernel_size"], named["stride"], named["padding"])
        if any(kernel == stride and (size + 2 * pad) % kernel for size, kernel, stride, pad in dims):
            found.append(node)
    return found


def computed_conv_weights(canonicalize: Any, graph: Graph) -> list[Node]:
    """`CanonicalizeConv` takes the first operand of a computed weight for the weight."""
    is_weight = weight_predicate(canonicalize.edge_program)
    found = []
    for node, named in _calls(graph, exir_ops.edge.aten.convolution.default):
        weight = named["weight"].args[0] if named["weight"].target in dq_ops else named["weight"]
        is_rewritten = len(named["stride"]) == 1 or (named["transposed"] and set(named["dilation"]) != {1})
        if is_rewritten and not is_weight(weight):
            pin_to_cpu(node, _COMPUTED_WEIGHT)
            found.append(node)
    return found


def with_every_rank(layouts: dict[int, tuple[str, str]]) -> dict[int, tuple[str, str]]:
    """Extends `LayoutTransform.layout_type`, which knows the ranks 1 to 5. The others keep their order."""
    return {rank: (string.ascii_uppercase[:rank],) * 2 for rank in range(len(string.ascii_uppercase))} | layouts
