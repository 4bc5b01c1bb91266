"""Copies some nodes of a program into a program of their own, to trace or compile them alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import (
    ExportedProgram,
    ExportGraphSignature,
    ModuleCallEntry,
    ModuleCallSignature,
    graph_signature as gs,
)
from torch.fx import Graph, Node

from etnpu._compat.private.torch import TrainingIRVerifier, tree_structure
from etnpu.exir.graph.kinds import aten_op

_ARGUMENT_KINDS = {
    torch.SymInt: gs.SymIntArgument,
    torch.SymFloat: gs.SymFloatArgument,
    torch.SymBool: gs.SymBoolArgument,
}


def extract(
    program: ExportedProgram,
    nodes: Sequence[Node],
    outputs: Sequence[Node],
    is_weight: Callable[[Node], bool] = lambda _: False,
    as_aten: bool = False,
) -> ExportedProgram:
    """`nodes` are in graph order. What else they read becomes an input, weights first, in order of first use."""
    read = read_by(nodes)
    weights, inputs = [n for n in read if is_weight(n)], [n for n in read if not is_weight(n)]

    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in (*weights, *inputs):
        copies[node] = graph.placeholder(node.name)
        copies[node].target = copies[node].name
        copies[node].meta = dict(node.meta)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if as_aten:
            copies[node].target = aten_op(node) or node.target
    graph.output(tuple(copies[node] for node in outputs))

    stored = {spec.arg.name: spec for spec in program.graph_signature.input_specs} if weights else {}
    signature = ExportGraphSignature(
        input_specs=[
            *(dataclasses.replace(stored[node.name], arg=_argument(copies[node])) for node in weights),
            *(gs.InputSpec(gs.InputKind.USER_INPUT, _argument(copies[node]), None) for node in inputs),
        ],
        output_specs=[gs.OutputSpec(gs.OutputKind.USER_OUTPUT, _argument(copies[node]), None) for node in outputs],
    )
    call = ModuleCallSignature([], [], tree_structure(((0,) * len(inputs), {})), tree_structure((0,) * len(outputs)))
    targets = {stored[node.name].target for node in weights}
    return ExportedProgram(
        root=program.graph_module,
        graph=graph,
        graph_signature=signature,
        state_dict={name: program.state_dict[name] for name in targets if name in program.state_dict},
        constants={name: program.constants[name] for name in targets if name in program.constants},
        range_constraints=dict(program.range_constraints),
        module_call_graph=[ModuleCallEntry("", call)],
        verifiers=[TrainingIRVerifier] if as_aten else program.verifiers,
    )


def read_by(nodes: Sequence[Node]) -> list[Node]:
    """The other nodes that `nodes` read, in order of first use."""
    members = set(nodes)
    return list(dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in members))


def _argument(node: Node) -> Any:
    return _ARGUMENT_KINDS.get(type(node.meta["val"]), gs.TensorArgument)(node.name)
