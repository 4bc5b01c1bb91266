"""Gives a reader to each delegate input that no builder read, such as the destination of a `copy`.

A QNN graph's inputs are those that its ops read, while the runtime passes every input of the delegate, by position.
The reader is a Reshape whose result nothing uses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.qualcomm.builders.node_visitor import NodeVisitor
from executorch.backends.qualcomm.builders.node_visitor_manager import generate_node_to_external_map
from executorch.backends.qualcomm.builders.qnn_constants import OpCast, OpReshape
from torch.export import ExportedProgram

from etnpu.backends.qualcomm.builders.op_sequence import OpSequence

_READERS = "etnpu_input_readers"


def reading_every_input(check: Callable[[ExportedProgram, Any], None]) -> Callable[[ExportedProgram, Any], None]:
    """Extends `_check_io_binding`, the one place that is shown which tensors the builders defined."""

    def check_io_binding(program: ExportedProgram, nodes_to_wrappers: Any) -> None:
        external_ids = generate_node_to_external_map(program)
        visitor = NodeVisitor(external_ids, program, enable_tensor_dump=False)
        readers = []
        for node in external_ids:
            if node.op == "placeholder" and not nodes_to_wrappers[node.name]:
                qnn, value = OpSequence(visitor, node, nodes_to_wrappers), node.meta["val"]
                # HTP has int64 only as the input of a Cast.
                kind, read = (OpCast, value.to(torch.int32)) if value.dtype == torch.int64 else (OpReshape, value)
                qnn.add(kind, [qnn.tensor(node, value)], qnn.extra(read, encoded_like=node))
                readers += qnn.ops
        check(program, nodes_to_wrappers)
        program.graph_module.meta[_READERS] = readers

    return check_io_binding


def with_readers(build: Callable[..., Any]) -> Callable[..., Any]:
    """Extends `QnnBackend._build_op_wrappers`, which returns bytes for a precompiled graph."""

    @functools.wraps(build)
    def build_op_wrappers(edge_program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        ops = build(edge_program, *args, **kwargs)
        readers = edge_program.graph_module.meta.pop(_READERS, None)
        return [*readers, *ops] if readers else ops

    return build_op_wrappers
