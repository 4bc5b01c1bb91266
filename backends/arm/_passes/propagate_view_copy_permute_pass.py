"""What TOSA and Vela add to the rules of permute and view propagation."""

from __future__ import annotations

import torch
from executorch.backends.arm.tosa.mapping import TosaSpecialDtype
from executorch.backends.arm.tosa.specification import TosaSpecification
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.private.exir import exir_ops
from etnpu.backends.transforms.layout.crossings import MATRICES, POINTWISE, POINTWISE_IN_FIRST, Crossing
from etnpu.backends.transforms.layout.op_frame import Frame, Kind
from etnpu.backends.transforms.propagate_view_copy_permute_pass import PropagateViewCopyPermuteUpPass
from etnpu.exir.graph.arguments import arguments

_tosa = exir_ops.backend.tosa
_SPECIAL_DTYPE = TosaSpecialDtype.meta_key()
_AXIS_BOUND = (exir_ops.edge.aten.argmax.default, exir_ops.edge.aten.argmin.default)  # Vela takes only some axes.
_MAX_SIZE = 1 << 16  # Of one dim of an Ethos-U feature map.


class PropagateTosaViewCopyPermutePass(PropagateViewCopyPermuteUpPass):
    """Ties go up, because Ethos-U85 can transpose as it writes the result of the op before."""

    def __init__(self, tosa_spec: TosaSpecification, exported_program: ExportedProgram | None = None) -> None:
        super().__init__(exported_program)
        self.tosa_spec = tosa_spec

    def crossing(self, node: Node) -> Crossing | None:
        if any(_is_packed(tensor) for tensor in (node, *node.all_input_nodes)):
            return None
        if node.target in _AXIS_BOUND:
            return None
        if node.target == _tosa.TABLE.default:
            return POINTWISE_IN_FIRST
        if node.target == _tosa.RESCALE.default:
            return POINTWISE if _is_plain_rescale(node) else None
        return super().crossing(node)

    def batching(self, node: Node) -> Crossing | None:
        """An accumulator's rescale cannot change layout, but it can split together with its matmul."""
        if node.target == _tosa.MATMUL.default:
            return MATRICES if self.is_movable(node) else None
        if node.target == _tosa.RESCALE.default and node.all_input_nodes[0].target == _tosa.MATMUL.default:
            return POINTWISE
        return self.crossing(node)

    def accepts(self, node: Node, old: Frame, new: Frame) -> bool:
        if not super().accepts(node, old, new) or _longest(new) > max(_longest(old), _MAX_SIZE):
            return False
        if node.target == _tosa.TABLE.default:
            # Vela miscompiles a table on [N, 1, 1, C] after a convolution or a matmul.
            return not (new.rank == 4 and new.shapes[0][0] > 1 and new.shapes[0][1:3] == (1, 1))
        # What Ethos-U55 can reduce depends on the dim, and the partitioner checked only this one.
        return not (self.tosa_spec.is_U55_subset and new.kind is Kind.REDUCE)

    def is_movable(self, node: Node) -> bool:
        return not any(_is_packed(tensor) for tensor in (node, *node.all_input_nodes))

    def max_transpose_rank(self, tensor: Node) -> int:
        if self.tosa_spec.is_U55_subset:
            return 4 if tensor.meta["val"].dtype in (torch.int8, torch.int16) else 0
        return 6


def _longest(frame: Frame) -> int:
    return max(map(max, frame.shapes))


def _is_packed(node: Node) -> bool:
    """Such a tensor is not stored as its fake value says, or may exist only at the graph's boundary."""
    return bool(node.meta.get(_SPECIAL_DTYPE)) or getattr(node.meta.get("val"), "dtype", None) == torch.uint8


def _is_plain_rescale(node: Node) -> bool:
    """One scale, and not the rescale of an accumulator, which Vela needs directly after its convolution or matmul."""
    args, source = arguments(node), node.all_input_nodes[0]
    is_accumulator = source.meta["val"].dtype == torch.int32 and source.target in _accumulating_ops()
    return len(args["scale"]) == 1 and not (args["input_unsigned"] or args["output_unsigned"] or is_accumulator)


def _accumulating_ops() -> tuple[object, ...]:
    ops = (_tosa.CONV2D, _tosa.CONV3D, _tosa.DEPTHWISE_CONV2D, _tosa.TRANSPOSE_CONV2D, _tosa.MATMUL, _tosa.RESIZE)
    return tuple(op.default for op in ops)
