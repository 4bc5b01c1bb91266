"""What HTP and QNN's builders add to the rules of permute and view propagation."""

from __future__ import annotations

import functools
from collections.abc import Collection

import torch
from executorch.backends.qualcomm.utils.constants import QCOM_INSERTED_PERMUTE, QCOM_QUANT_ATTRS
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.private.exir import exir_ops
from etnpu.backends.qualcomm.builders.tensor_encoding import element_bytes, encoding_of, keeps_encoding
from etnpu.backends.qualcomm.cost.model import FAST_RANK, transpose_cycles
from etnpu.backends.transforms.layout.cheapest_stages import MOST_DIMS, Price
from etnpu.backends.transforms.layout.crossings import POINTWISE_IN_FIRST, Crossing
from etnpu.backends.transforms.layout.dim_maps import Dims, PermuteMap, Shape
from etnpu.backends.transforms.layout.op_frame import Frame
from etnpu.backends.transforms.layout.rearrangement import Transposition
from etnpu.backends.transforms.propagate_view_copy_permute_pass import (
    MATMULS,
    PERMUTE,
    PropagateViewCopyPermuteDownPass,
)
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.encoding import Encoding

_aten = exir_ops.edge.aten
SOFTMAXES = (_aten._softmax.default, _aten._log_softmax.default, _aten._safe_softmax.default)
# HTP computes these wrongly along some axes, so no move may put them on another.
_AXIS_BOUND = (_aten.cumsum.default, _aten.expand_copy.default, _aten.repeat.default)
_LAST_DIM_NORM = Crossing(
    lambda args, frame: frame._replace(dims=(frame.rank - 1,)) if len(args["normalized_shape"]) == 1 else None,
    only_first=True,
)
_PRICES = {size: functools.partial(transpose_cycles, bytes_each=size) for size in (1, 2, 4)}


class PropagateHtpViewCopyPermutePass(PropagateViewCopyPermuteDownPass):
    """Runs on a delegate's graph, after its Q and DQ nodes have become encodings.

    Ties push transposes off the tensors in `near_channels_last`, so that none parts a convolution from its
    activation. Elsewhere nothing moves without a gain, since HTP's compiler matches patterns of ops and shapes.
    """

    moves_views = False
    max_written_rank = FAST_RANK

    def __init__(self, exported_program: ExportedProgram | None, near_channels_last: Collection[Node] = ()) -> None:
        super().__init__(exported_program)
        self.near_channels_last = near_channels_last

    def crossing(self, node: Node) -> Crossing | None:
        if node.target == _aten.prelu.default:
            crossing = POINTWISE_IN_FIRST if has_one_slope(node) else None
        else:
            crossing = super().crossing(node)
        if not crossing or node.target in _AXIS_BOUND or _lends_encoding(node):
            return None
        return crossing if all(map(_has_no_axis, (node, *node.all_input_nodes))) else None

    def batching(self, node: Node) -> Crossing | None:
        crossing = _LAST_DIM_NORM if node.target == _aten.rms_norm.default else super().batching(node)
        tensors = (node, *node.all_input_nodes[: 1 if crossing is _LAST_DIM_NORM else None])
        return crossing if crossing and all(map(_has_no_axis, tensors)) and not _lends_encoding(node) else None

    def accepts(self, node: Node, old: Frame, new: Frame) -> bool:
        if node.target in SOFTMAXES and new.dims != (new.rank - 1,):
            return False
        # The partitioner validated the op at one rank, and only pointwise ops are sure to run at the others.
        return new.rank == old.rank or (not old.dims and super().accepts(node, old, new))

    def is_movable(self, node: Node) -> bool:
        return self.only_moves(node, node.all_input_nodes[0])

    def only_moves(self, node: Node, source: Node) -> bool:
        return QCOM_INSERTED_PERMUTE not in node.meta and _has_no_axis(source) and keeps_encoding(node, source)

    def is_foldable(self, constant: Node) -> bool:
        return _has_no_axis(constant)

    def position(self, tensor: Node, index: int, count: int) -> int:
        return super().position(tensor, index, count) if tensor in self.near_channels_last else 0

    def element_bytes(self, tensor: Node) -> int:
        return element_bytes(tensor)

    def max_transpose_rank(self, tensor: Node) -> int:
        return 0 if tensor.meta["val"].dtype == torch.int64 else MOST_DIMS

    def price(self, tensor: Node) -> Price | None:
        return _PRICES.get(element_bytes(tensor))

    def free_transposition(self, reader: Node, operand: Node) -> Transposition | None:
        shape = tuple(operand.meta["val"].shape)
        if reader.target not in MATMULS or operand is not reader.args[1] or len(shape) < 2:
            return None
        undone = Transposition.of(shape, (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2))
        return undone and undone.inverse()

    def annotate(self, node: Node, source: Node) -> None:
        _copy_encoding(node, source)


def add_permute(source: Node, order: Dims, before: Node, shape: Shape | None = None) -> Node:
    """A permute with its source's encoding."""
    value = source.meta["val"].new_empty(shape or PermuteMap(order).shape(tuple(source.meta["val"].shape)))
    node = Builder(source, before=before).known(value, PERMUTE, source, list(order))
    _copy_encoding(node, source)
    return node


def has_one_slope(prelu: Node) -> bool:
    """HTP lays several slopes along the last dim, which must then be the channels."""
    return prelu.all_input_nodes[-1].meta["val"].numel() == 1


def _has_no_axis(tensor: Node) -> bool:
    encoding = encoding_of(tensor)
    return not encoding or Encoding.of_notes(encoding) is not None


def _lends_encoding(node: Node) -> bool:
    """A mutable buffer can be without an encoding until the builder of the op that reads it gives it one."""
    inputs = (each for each in node.all_input_nodes if each.op == "placeholder" and not encoding_of(each))
    return bool(encoding_of(node)) and any(each.meta["val"].is_floating_point() for each in inputs)


def _copy_encoding(node: Node, source: Node) -> None:
    if encoding := encoding_of(source):
        node.meta[QCOM_QUANT_ATTRS] = encoding
