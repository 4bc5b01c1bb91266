"""Sets up etnpu's fusions from ExecuTorch's pass objects, and adds the checks that its other fusions lack."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from executorch.backends.qualcomm.builders.custom_ops import _hadamard_matrix
from executorch.backends.qualcomm.builders.utils import is_mutable_buffer_input, is_parameter
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etnpu.backends.qualcomm._passes.matching import mutates, owner
from etnpu.backends.qualcomm._passes.recompose_pixel_unshuffle import RecomposePixelUnshuffle
from etnpu.backends.qualcomm._passes.recompose_rms_norm import RecomposeRmsNorm
from etnpu.backends.transforms.rewrite.emitter import arguments

_HADAMARD_TOLERANCE = 1e-4  # relative to the size of an entry


def sound_rms_norm(stock: Any) -> RecomposeRmsNorm:
    return RecomposeRmsNorm(stock.quantization_capture, getattr(stock, "edge_program", None))


def sound_pixel_unshuffle(stock: Any) -> RecomposePixelUnshuffle:
    return RecomposePixelUnshuffle(quantization_capture=stock.op is RecomposePixelUnshuffle(True).op)


def taking_edge_program(init: Callable[..., None]) -> Callable[..., None]:
    """The pass manager hands the program, with its constants, to a pass whose signature asks for it."""

    def __init__(self: Any, quantization_capture: bool = False, edge_program: ExportedProgram | None = None) -> None:
        init(self, quantization_capture)
        self.edge_program = edge_program

    return __init__


def checking_hadamard(matches: Callable[..., bool]) -> Callable[..., bool]:
    """ExecuTorch compares the weight to within an absolute 1e-4, which any small enough matrix passes."""

    def is_hadamard_transform(self: Any, graph_module: GraphModule, node: Node) -> bool:
        if not matches(self, graph_module, node):
            return False
        x, weight = node.all_input_nodes[0], node.all_input_nodes[-1]
        values = operator.attrgetter(str(weight.target))(graph_module).detach()
        if values.dim() == 4 and x.meta["val"].dim() != 4:
            return False  # Without a batch, channels are not in dim 1.
        if any(mutates(n) and owner(n.all_input_nodes[0]).target == weight.target for n in graph_module.graph.nodes):
            return False
        values = values.flatten(1).double()
        size = values[0, 0].abs()
        hadamard = _hadamard_matrix(len(values), values.device, values.dtype) * size
        return len(values) > 1 and bool(size > 0 and (values - hadamard).abs().max() <= _HADAMARD_TOLERANCE * size)

    return is_hadamard_transform


def checking_batch_norm(can_fuse: Callable[..., bool]) -> Callable[..., bool]:
    """ExecuTorch checks that the two weights are constant, but not the biases or the statistics."""

    def checked(conv: Node, bn: Node, program: ExportedProgram) -> bool:
        folded = [n for n in (*conv.args[1:3], *bn.args[1:5]) if n is not None]
        return (
            can_fuse(conv, bn, program)
            and not arguments(bn).get("training")
            and all(is_parameter(n, program) and not is_mutable_buffer_input(n, program) for n in folded)
        )

    return checked
