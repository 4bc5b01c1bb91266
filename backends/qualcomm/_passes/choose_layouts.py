"""Chooses the memory order of every tensor in a delegate, so that its transposes cost HTP the fewest cycles.

QNN's builders want an op that runs channels-last to keep its NCHW fake values, under an axis order. Each such op
is fenced in by relabels: identity permutes that only switch between that bookkeeping and the true shape, and
become no QNN op. Outside the fences every fake value is the true shape and every transpose is an ordinary
permute, so the backend-neutral propagation can move, fuse and fold them together with the model's own.
"""

from __future__ import annotations

import operator
import string
from typing import Any

import torch
from executorch.backends.qualcomm.utils.constants import QCOM_AXIS_ORDER, QCOM_INSERTED_PERMUTE
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu._compat.private.exir import exir_ops
from etnpu._compat.private.qualcomm import FuseConsecutiveTranspose, stock
from etnpu.backends.qualcomm._passes.fill_tiles import fill_tiles
from etnpu.backends.qualcomm._passes.order_outputs import order_outputs
from etnpu.backends.qualcomm._passes.propagate_view_copy_permute_pass import (
    SOFTMAXES,
    PropagateHtpViewCopyPermutePass,
    add_permute,
    has_one_slope,
)
from etnpu.backends.qualcomm.builders.op_grid_sample import HAS_PLAIN_GRID
from etnpu.backends.qualcomm.utils.target import Target
from etnpu.backends.transforms.layout.dim_maps import Dims, PermuteMap, Shape
from etnpu.backends.transforms.propagate_view_copy_permute_pass import has_symbolic_shapes
from etnpu.exir.graph.encoding import Encoding

_aten = exir_ops.edge.aten
_GRID_SAMPLERS = (_aten.grid_sampler_2d.default, _aten.grid_sampler_3d.default)
# What HTP takes of these depends on the axis, so each keeps the layout in which the partitioner validated it.
_AS_VALIDATED = (
    _aten.cumsum.default,
    _aten.reflection_pad1d.default,
    _aten.reflection_pad2d.default,
    _aten.sort.default,
    _aten.topk.default,
)


class LayoutTransform(stock.LayoutTransform):
    # The builders of these two ignore an axis order.
    layout_agnostic_ops = stock.LayoutTransform.layout_agnostic_ops - {_aten.bmm.default, _aten.repeat.default}
    # Stock knows the ranks 1 to 5. The others keep their order.
    layout_type = {rank: (string.ascii_uppercase[:rank],) * 2 for rank in range(26)} | stock.LayoutTransform.layout_type

    def is_edge_condition(self, node: Any) -> bool:
        """A dynamic size has no layout, and stock asks for its shape."""
        is_size = isinstance(node, Node) and isinstance(node.meta.get("val"), torch.SymInt | int)
        return is_size or super().is_edge_condition(node)


class ChooseLayouts(PassBase):
    """Takes the place of `LayoutTransform` and `FuseConsecutiveTranspose` in preprocess.

    Those two still run where shapes are dynamic, so bytes are unknown, and where tensors are dumped for the
    debugger, which compares each with the edge graph's.
    """

    def __init__(self, edge_program: ExportedProgram, target: Target | None = None) -> None:
        self.edge_program, self.target = edge_program, target or Target()

    def call(self, graph_module: GraphModule) -> PassResult:
        if self.target.dumps_tensors or has_symbolic_shapes(graph_module):
            LayoutTransform(self.edge_program, insert_permute=True)(graph_module)
            return FuseConsecutiveTranspose()(graph_module)
        nodes = list(graph_module.graph.nodes)
        near_channels_last = {node for node in nodes if QCOM_AXIS_ORDER in node.meta}
        orders = {node: order for node in nodes if (order := _required_order(node))}
        for node in near_channels_last:
            node.meta = {key: value for key, value in node.meta.items() if key != QCOM_AXIS_ORDER}
        for node, order in orders.items():
            near_channels_last.update(_fence(node, order))
        propagation = PropagateHtpViewCopyPermutePass(self.edge_program, near_channels_last)
        propagation(graph_module)
        if fill_tiles(graph_module, propagation, near_channels_last):
            propagation(graph_module)
        order_outputs(graph_module.graph, self.edge_program)
        graph_module.recompile()
        return PassResult(graph_module, True)


def _required_order(node: Node) -> Dims | None:
    """The order of dims in which HTP must get this op's tensors, if the op has a say."""
    if node.target in SOFTMAXES:
        rank = _rank(node)
        dim: int = node.args[1] % max(rank, 1)  # type: ignore[operator, assignment]
        return (*range(dim), *range(dim + 1, rank), dim) if dim < rank - 1 else None
    if node.target == _aten.cumsum.default and (encoding := Encoding.of(node)) and encoding.bits <= 8:
        return tuple(range(_rank(node)))  # Its dim has been moved to the end, and is wrong anywhere else.
    is_channels_last = (
        node.target in LayoutTransform.layout_sensitive_ops
        or (node.target in _AS_VALIDATED and QCOM_AXIS_ORDER in node.meta)
        or (node.target == _aten.prelu.default and not has_one_slope(node))
    )
    return (0, *range(2, rank), 1) if is_channels_last and (rank := _rank(node.all_input_nodes[0])) > 2 else None


def _fence(op: Node, order: Dims) -> list[Node]:
    """Makes `op` run in this order, between explicit permutes. Returns the tensors that it writes."""
    permute, source = PermuteMap(order), op.all_input_nodes[0]
    op.update_arg(0, _relabel(add_permute(source, order, op), _shape(source), op))

    items = [user for user in op.users if user.target is operator.getitem and _rank(user) == len(order)]
    written = []
    for result in [op] if isinstance(op.meta["val"], torch.Tensor) else items:
        readers, following = list(result.users), result.next
        stored = _relabel(result, permute.shape(_shape(result)), following)
        restored = add_permute(stored, permute.inverse().order, following)
        for reader in readers:
            reader.replace_input_with(result, restored)
        written.append(stored)
    for node in (op, *items):
        node.meta = {**node.meta, QCOM_AXIS_ORDER: order}
    if op.target in _GRID_SAMPLERS:
        op.meta[HAS_PLAIN_GRID] = True
    return written


def _relabel(source: Node, shape: Shape, before: Node) -> Node:
    node = add_permute(source, tuple(range(len(shape))), before, shape)
    node.meta[QCOM_INSERTED_PERMUTE] = True
    return node


def _shape(node: Node) -> Shape:
    return tuple(node.meta["val"].shape)


def _rank(node: Node) -> int:
    return node.meta["val"].dim()
