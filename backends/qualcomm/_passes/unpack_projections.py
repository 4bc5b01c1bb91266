"""Gives Q, K and V a linear layer each, where the model has one for all three.

Nothing is then left to cut apart at run time, and a factor on Q has a weight of its own to go into.
"""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.qualcomm.builders.node_visitor import PER_CHANNEL_ENCODING
from executorch.backends.qualcomm.utils.constants import QCOM_ENCODING, QCOM_QUANT_ATTRS, QCOM_SCALES, QCOM_ZERO_POINTS
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.qualcomm._passes.propagate_view_copy_permute_pass import PropagateHtpViewCopyPermutePass
from etnpu.backends.qualcomm.cost.model import FAST_RANK
from etnpu.backends.qualcomm.utils.target import Target
from etnpu.backends.transforms.layout.program_constants import ProgramConstants
from etnpu.backends.transforms.propagate_view_copy_permute_pass import MATMULS
from etnpu.backends.transforms.strided.emit_movement import read_view
from etnpu.backends.transforms.strided.movement_views import moved_from
from etnpu.backends.transforms.strided_plan.strided_view import View, merge_dims
from etnpu.exir.graph.builder import Builder, erase_unused
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.kinds import is_op
from etnpu.exir.graph.op import set_value, shape_of
from etnpu.exir.speed.fake_values import new_empty

aten = torch.ops.aten

_MOST_PARTS = 3


class UnpackProjections(PassBase):
    def __init__(self, edge_program: ExportedProgram, target: Target | None = None) -> None:
        self.edge_program, self.target = edge_program, target or Target()
        self.rules = PropagateHtpViewCopyPermutePass(edge_program)

    def call(self, graph_module: GraphModule) -> PassResult:
        matmuls = (node for node in graph_module.graph.nodes if node.target in MATMULS)
        layers = dict.fromkeys(_origin(operand) for matmul in matmuls for operand in matmul.all_input_nodes)
        packed = {layer: parts for layer in layers if is_op(layer, aten.linear) and (parts := self._parts(layer))}
        if not packed or self.target.dumps_tensors:
            return PassResult(graph_module, False)
        constants = ProgramConstants(graph_module, self.edge_program)
        for layer, parts in packed.items():
            if all(weight in constants and _has_rows(weight) for weight in layer.all_input_nodes[1:]):
                for part, view in parts.items():
                    self._compute_apart(layer, part, view, constants)
        constants.finish()
        graph_module.recompile()
        return PassResult(graph_module, True)

    def _parts(self, layer: Node) -> dict[Node, View] | None:
        """The nodes that share out the layer's columns, each as a view of its result, if nothing else reads that."""
        parts: dict[Node, View] = {}
        pending: list[tuple[Node, View | None]] = [(layer, None)] if len(layer.all_input_nodes) > 1 else []
        while pending:
            node, before = pending.pop()
            for user in node.users:
                for reader in user.users if is_op(user, aten.split_with_sizes_copy, aten.split_with_sizes) else [user]:
                    moved = moved_from(reader)
                    view = moved and (moved[1].through(before) if before else moved[1])
                    if not view or not view.is_nested or not self.rules.only_moves(reader, node):
                        return None
                    if view.numel == layer.meta["val"].numel():
                        pending.append((reader, view))
                    else:
                        parts[reader] = view
        columns = [_columns(layer, view) for view in parts.values()]
        taken = sorted(column for each in columns if each for column in each.addresses())
        return (
            parts if all(columns) and 1 < len(parts) <= _MOST_PARTS and taken == [*range(shape_of(layer)[-1])] else None
        )

    def _compute_apart(self, layer: Node, part: Node, view: View, constants: ProgramConstants) -> None:
        rows = torch.from_numpy(_columns(layer, view).addresses())  # type: ignore[union-attr]
        weights = {each: constants.add(constants.read(each)[rows], each, layer) for each in layer.all_input_nodes[1:]}
        for weight in weights.values():
            if notes := weight.meta.get(QCOM_QUANT_ATTRS):
                own = {key: notes[key][rows] for key in (QCOM_SCALES, QCOM_ZERO_POINTS) if notes.get(key) is not None}
                weight.meta[QCOM_QUANT_ATTRS] = {**notes, **own}
        narrow = Builder(layer).copy(layer, weights)
        set_value(narrow, new_empty(layer.meta["val"], (*shape_of(layer)[:-1], len(rows))))
        build, sources = Builder(part), part.all_input_nodes

        def call(op: Any, source: Node, *args: Any) -> Node:
            self.rules.annotate(node := build(op, source, *args), narrow)
            return node

        within = View.of_dims(_dense_strides(view))
        build.replace_with(read_view(narrow, within, shape_of(part), call, FAST_RANK))
        erase_unused(layer.graph, sources)


def _origin(node: Node) -> Node:
    """What computes a matmul's operand, before it is moved and scaled."""
    while (moved := moved_from(node)) or is_op(node, aten.mul.Tensor, aten.div.Tensor, aten._to_copy):
        node = moved[0] if moved else node.all_input_nodes[0]
    return node


def _columns(layer: Node, view: View) -> View | None:
    """Those that the view reads, in order, if it reads them in every row."""
    width = shape_of(layer)[-1]
    height = layer.meta["val"].numel() // width
    split = view.packed.through(View((height, width), (2 * width, 1)))  # With gaps, no dim can span rows and columns.
    if split is None or merge_dims([dim for dim in split.dims if dim[1] > width]) != merge_dims([(height, 2 * width)]):
        return None
    return View.of_dims([dim for dim in split.dims if dim[1] <= width], split.offset)


def _dense_strides(view: View) -> list[tuple[int, int]]:
    """The view's dims over a copy of only the elements that it reads."""
    order = view.memory_order
    strides = dict(zip(order, View.contiguous([view.size[dim] for dim in order]).stride))
    return [(size, strides[dim]) for dim, size in enumerate(view.size)]


def _has_rows(weight: Node) -> bool:
    """Whether a row can be cut out with its encoding."""
    notes = weight.meta.get(QCOM_QUANT_ATTRS)
    return not notes or bool(Encoding.of_notes(notes)) or notes.get(QCOM_ENCODING) in PER_CHANNEL_ENCODING
