"""Fuses `gain * (x * rsqrt(mean(x ** 2, -1) + eps))` into `rms_norm`, and nothing that only resembles it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.exir.graph.aliases import stored_values, written_by
from etnpu.exir.graph.arguments import arguments
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import same_shape
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten


class RecomposeRmsNorm(PassBase):
    """Works on ATen and edge graphs."""

    def __init__(self, edge_program: ExportedProgram | None = None) -> None:
        self.edge_program = edge_program

    def call(self, graph_module: GraphModule) -> PassResult:
        graph = graph_module.graph
        if not any(is_op(node, aten.rsqrt) for node in graph.nodes):
            return PassResult(graph_module, False)
        stored = stored_values(graph_module, self.edge_program)
        since_last_write: set[Node] = set()
        modified = False
        for node in graph.nodes:
            if written_by(node):
                since_last_write.clear()
            since_last_write.add(node)
            if is_op(node, aten.mul) and (args := _Match(node, stored, since_last_write).arguments()):
                Builder(node).fuse(aten.rms_norm.default, *args)
                modified = True
        if modified:
            graph_module.recompile()
        return PassResult(graph_module, modified)


def _either_order(node: Any, op: Any) -> Iterator[tuple[Any, Any]]:
    if is_op(node, op) and arguments(node).get("alpha", 1) == 1:
        yield node.args[0], node.args[1]
        yield node.args[1], node.args[0]


class _Match:
    """Reads the pattern backwards from its last product."""

    def __init__(self, last: Node, stored: Stored, since_last_write: set[Node]) -> None:
        self.last = last
        self.result = last.meta["val"]
        self.stored = stored
        self.since_last_write = since_last_write

    def arguments(self) -> tuple[Any, ...] | None:
        for gain, normalized in _either_order(self.last, aten.mul):
            if not self._is_gain(gain):
                continue
            for scaled, factor in _either_order(self._uncast(normalized), aten.mul):
                x = self._uncast(scaled)
                if self._is_input(x) and (eps := self._epsilon(self._uncast(factor), x)) is not None:
                    return x, list(gain.meta["val"].shape), gain, eps
        return None

    def _is_gain(self, node: Any) -> bool:
        return (
            isinstance(node, Node)
            and self.stored.is_weight(node.all_input_nodes[0] if is_op(node, Kind.DEQUANTIZE) else node)
            and node.meta["val"].dim() == 1
            and node.meta["val"].dtype == self.result.dtype
            and same_shape(node.meta["val"].shape, self.result.shape[-1:])
        )

    def _is_input(self, node: Any) -> bool:
        value = node.meta.get("val") if isinstance(node, Node) else None
        return (
            isinstance(value, torch.Tensor)
            and value.dtype == self.result.dtype
            and same_shape(value.shape, self.result.shape)
        )

    def _epsilon(self, factor: Any, x: Node) -> float | None:
        if is_op(factor, aten.rsqrt):
            for mean, eps in _either_order(factor.args[0], aten.add):
                if self._is_mean_square(mean, x):
                    return self._number(eps)
        return None

    def _is_mean_square(self, mean: Any, x: Node) -> bool:
        if not is_op(mean, aten.mean) or not self._is_exact(mean):
            return False
        rank, given = self.result.dim(), arguments(mean)
        dims = [dim % rank for dim in given.get("dim") or range(rank)]
        return dims == [rank - 1] and bool(given.get("keepdim") or rank == 1) and self._is_square(given["self"], x)

    def _is_square(self, node: Node, x: Node) -> bool:
        if is_op(node, aten.pow):
            factors = node.args[:1] if self._number(node.args[1]) == 2 else ()
        else:
            factors = node.args if is_op(node, aten.mul, aten.square) else ()
        # The fused op reads x later than the square did, so nothing may be written in between.
        return bool(factors) and node in self.since_last_write and all(self._uncast(f) is x for f in factors)

    def _number(self, operand: Any) -> float | None:
        if not isinstance(operand, Node):
            return float(operand)
        tensor = self.stored.tensor(operand) if self.stored.is_weight(operand) else None
        return float(tensor.detach()) if tensor is not None and tensor.numel() == 1 else None

    def _uncast(self, node: Any) -> Any:
        """Looks through casts that keep at least the result's precision."""
        while is_op(node, Kind.CAST) and self._is_exact(node) and self._is_exact(node.args[0]):
            node = node.args[0]
        return node

    def _is_exact(self, node: Any) -> bool:
        dtype = node.meta["val"].dtype
        return dtype.is_floating_point and torch.promote_types(dtype, self.result.dtype) == dtype
