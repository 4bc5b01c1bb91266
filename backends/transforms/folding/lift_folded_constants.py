"""Turns the results of folding into buffers of the program."""

from __future__ import annotations

import hashlib
from collections import Counter

import torch
from executorch.exir.pass_base import ExportPass, PassResult
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import GraphModule

from etnpu.backends.transforms.folding.fold_constants import FOLDED
from etnpu.exir.graph.builder import Builder


class LiftFoldedConstants(ExportPass):
    def __init__(self, edge_program: ExportedProgram) -> None:
        super().__init__()
        self.edge_program = edge_program

    def call(self, graph_module: GraphModule) -> PassResult:
        return PassResult(graph_module, lift_folded_constants(self.edge_program))


def lift_folded_constants(program: ExportedProgram) -> bool:
    """Edits `program` in place, and returns whether it changed.

    Unlike `lift_constant_tensor_pass`, this names an input as retracing will, since edge passes look weights up by
    name in the ATen program. A buffer is named by its content, since all methods share one table of names.
    """
    graph, signature = program.graph, program.graph_signature
    folded = [node for node in graph.find_nodes(op="get_attr") if node.meta.get(FOLDED)]
    if not folded:
        return False
    kinds = [spec.kind for spec in signature.input_specs]
    at = max((i + 1 for i, kind in enumerate(kinds) if kind in (InputKind.PARAMETER, InputKind.BUFFER)), default=0)
    inputs = graph.find_nodes(op="placeholder")
    anchor = inputs[at] if at < len(inputs) else next(n for n in graph.nodes if n.op != "placeholder")

    specs, seen = [], Counter[str]()
    for node in folded:
        tensor = getattr(program.graph_module, node.target)
        digest = _digest(tensor)
        while (name := f"folded_{digest}_{seen[digest]}") in program.state_dict:
            seen[digest] += 1
        program.state_dict[name] = tensor
        lifted = Builder(anchor).input(f"b_{name}", node.meta["val"])
        specs.append(InputSpec(InputKind.BUFFER, TensorArgument(lifted.name), name, persistent=True))
        node.replace_all_uses_with(lifted)
    for node in folded:
        graph.erase_node(node)
        delattr(program.graph_module, node.target)
    signature.input_specs = [*signature.input_specs[:at], *specs, *signature.input_specs[at:]]
    return True


def _digest(tensor: torch.Tensor) -> str:
    digest = hashlib.blake2b(f"{tensor.dtype}{tensor.shape}".encode(), digest_size=8)
    digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
