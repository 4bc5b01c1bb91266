"""Carries integers through TOSA's data layout ops, exactly, where the profile has those ops only for floats."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.arm.tosa.specification import TosaSpecification
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu._compat.private.exir import exir_ops
from etnpu.exir.graph.arguments import arguments
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.provenance import describe

_aten = exir_ops.edge.aten
_CAST = exir_ops.edge.dim_order_ops._to_dim_order_copy.default
_PADS = (_aten.constant_pad_nd.default, _aten.pad.default)
_LAYOUT_OPS = {
    *_PADS,
    _aten.cat.default,
    _aten.flip.default,
    _aten.permute_copy.default,
    _aten.repeat.default,
    _aten.slice_copy.Tensor,
    _aten.view_copy.default,
}
_CARRIERS = {torch.int8: torch.float16, torch.int16: torch.float32, torch.int32: torch.float32}
_Carried = dict[tuple[Node, torch.dtype], list[Node]]


class InsertDataLayoutCastsPass(PassBase):
    """int8 travels as float16 and int16 as float32. A run of layout ops is cast once at each end.

    No float holds every int32, so it travels as two: its nearest float32, and the small remainder.
    This must run after propagation, which would move a permute out from between its casts.
    """

    def __init__(self, tosa_spec: TosaSpecification) -> None:
        self.tosa_spec = tosa_spec

    def call(self, graph_module: GraphModule) -> PassResult:
        nodes = [node for node in graph_module.graph.nodes if node.target in _LAYOUT_OPS and self._needs_casts(node)]
        carried: _Carried = {}
        for node in nodes:
            _carry(node, carried)
        if nodes:
            graph_module.graph.eliminate_dead_code()
            graph_module.recompile()
        return PassResult(graph_module, bool(nodes))

    def _needs_casts(self, node: Node) -> bool:
        dtype, spec = node.meta["val"].dtype, self.tosa_spec
        if dtype == torch.bool or (spec.support_float() if dtype.is_floating_point else spec.support_integer()):
            return False
        if dtype == torch.int64 and spec.support_extension("int64"):
            return False
        if dtype not in _CARRIERS:
            way_out = "Quantize the op" if dtype.is_floating_point else "Use int32"
            raise TypeError(
                f"{spec} cannot move {dtype} data, nor cast it without loss, for {describe(node)}. "
                f"{way_out}, or lower for a specification with both the INT and the FP profile."
            )
        return True


def _carry(node: Node, carried: _Carried) -> None:
    build, dtype = Builder(node), node.meta["val"].dtype
    data: Any = node.args[0]
    sources = data if isinstance(data, list | tuple) else [data]
    for source in sources:
        if (source, dtype) not in carried:
            carried[source, dtype] = _split(build, source, dtype)
    inputs = [carried[source, dtype] for source in sources]
    parts = []
    for index, tensors in enumerate(zip(*inputs, strict=True)):
        first = list(tensors) if isinstance(data, list | tuple) else tensors[0]
        rest, kwargs = node.args[1:], node.kwargs
        if node.target in _PADS:
            _, *others, value = arguments(node).values()
            rest, kwargs = (*others, _split_number(int(value or 0))[index]), {}
        parts.append(build(node.target, first, *rest, **kwargs))
    integers = [build(_CAST, part, dtype=dtype) for part in parts]
    result = build(_aten.add.Tensor, *integers) if len(integers) > 1 else integers[0]
    carried[result, dtype] = parts
    build.replace_with(result)


def _split(build: Builder, tensor: Node, dtype: torch.dtype) -> list[Node]:
    nearest = build(_CAST, tensor, dtype=_CARRIERS[dtype])
    if dtype != torch.int32:
        return [nearest]
    # TOSA's cast to an integer saturates, so the remainder is right at the top of the range too.
    rounded = build(_CAST, nearest, dtype=dtype)
    exact = tensor if tensor.meta["val"].dtype == dtype else rounded  # A narrower input of a cat.
    return [nearest, build(_CAST, build(_aten.sub.Tensor, exact, rounded), dtype=torch.float32)]


def _split_number(value: int) -> tuple[float, float]:
    nearest = float(torch.tensor(value, dtype=torch.float32))
    return nearest, float(value - min(int(nearest), torch.iinfo(torch.int32).max))
