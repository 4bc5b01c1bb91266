"""Whether a program is quantized, and in how many bits."""

from __future__ import annotations

from collections.abc import Iterator

from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu import _graphs as graphs
from etnpu._simulation import folded_encodings
from etnpu.exir.graph.kinds import Kind, is_op


def is_quantized(program: ExportedProgram) -> bool:
    return any(_widths(program))


def activation_bits(program: ExportedProgram, inside: LoweredBackendModule | None = None) -> int | None:
    """Of the narrowest activations."""
    return min((bits for node, bits in _widths(program, inside) if node.op == "call_function"), default=None)


def _widths(program: ExportedProgram, inside: LoweredBackendModule | None = None) -> Iterator[tuple[Node, int]]:
    for delegate in (inside, *graphs.delegates(program)):
        encodings = folded_encodings(delegate)
        for node in (delegate.original_module if delegate else program).graph.nodes:
            if is_op(node, Kind.DEQUANTIZE):
                yield node.args[0], 8 * node.args[0].meta["val"].element_size()
            elif encoding := encodings(node):
                yield node, 8 if encoding.bits <= 8 else 16
