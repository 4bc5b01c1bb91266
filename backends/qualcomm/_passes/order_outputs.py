"""QNN's runtime binds a delegate's outputs in the order in which their ops were built, not by position."""

from __future__ import annotations

import operator
from typing import Any

from executorch.backends.qualcomm.utils.constants import QCOM_INSERTED_PERMUTE
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, Node

from etnpu.backends.qualcomm._passes.propagate_view_copy_permute_pass import add_permute


def order_outputs(graph: Graph, program: ExportedProgram) -> None:
    """From the first output that is built too early, each moves to the end, or is copied there if it cannot."""
    output = graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    places = {node: index for index, node in enumerate(graph.nodes)}
    latest = (-1, 0)
    for index, (node, spec) in enumerate(zip(results, program.graph_signature.output_specs, strict=True)):
        if spec.kind != OutputKind.USER_OUTPUT or not isinstance(node, Node):
            continue  # A mutated buffer is bound by name.
        is_item = node.target is operator.getitem
        place: Any = (places[node.all_input_nodes[0]], node.args[1]) if is_item else (places[node], 0)
        if place >= latest:
            latest = place
            continue
        latest = (len(places), 0)
        if node.op == "call_function" and not is_item and len(node.users) == 1:
            output.prepend(node)
        else:
            results[index] = add_permute(node, tuple(range(node.meta["val"].dim())), output)
            results[index].meta[QCOM_INSERTED_PERMUTE] = True
    output.args = (tuple(results),)
