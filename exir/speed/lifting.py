"""Makes a program of a graph module by lifting its weights to inputs, where `torch.export` would trace it again."""

from __future__ import annotations

import copy
import operator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import extract_val
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from etnpu._compat.private.torch import COPY_META_FIELDS, FakeTensorMode, OpOverload, TrainingIRVerifier, tree_leaves
from etnpu.exir.graph.stored import user_inputs, user_results
from etnpu.exir.speed.scope import sped_up

_KEPT_NOTES = (*COPY_META_FIELDS, "stack_trace")
_PREFIXES = {InputKind.PARAMETER: "p", InputKind.BUFFER: "b", InputKind.CONSTANT_TENSOR: "c"}


def is_plain(module: GraphModule, program: ExportedProgram, values: list[Any]) -> bool:
    """A graph of ops from tensors to tensors, of which a trace would only make a copy, and slowly."""
    calls = (node.target for node in module.graph.nodes if node.op.startswith("call_"))
    return (
        all(isinstance(each, OpOverload) or each is operator.getitem for each in calls)
        and all(isinstance(each, Tensor) for each in values)
        and all(isinstance(each, Node) and isinstance(each.meta["val"], Tensor) for each in user_results(program))
        and len(program.graph_signature.output_specs) == len(program.graph_signature.user_outputs)
    )


@sped_up(["remembered_fakes"])
def lifted(module: GraphModule, program: ExportedProgram, values: list[Any], example: Any) -> ExportedProgram:
    """It is called as `program` is. `values` are the inputs of `example`, in the program's order."""
    graph, mode = Graph(), FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    specs: list[InputSpec] = []

    def add_input(name: str, tensor: Tensor, kind: InputKind, target: str | None = None) -> Node:
        node = graph.placeholder(name)
        node.target, node.meta["val"] = node.name, mode.from_tensor(tensor, static_shapes=True)
        specs.append(InputSpec(kind, TensorArgument(node.name), target, True if kind == InputKind.BUFFER else None))
        return node

    # The inputs keep their names, whatever a weight or an op is called.
    slots = module.graph.find_nodes(op="placeholder")
    copies = {
        old: add_input(slot.name, value, InputKind.USER_INPUT)
        for old, slot, value in zip(slots, user_inputs(program), values, strict=True)
    }
    stored, weights = _stored(module), dict[str, Node]()
    with graph.inserting_before(next(iter(graph.nodes), None)):
        for kind, tensors in stored.items():
            for path, tensor in tensors.items():
                weights[path] = add_input(f"{_PREFIXES[kind]}_{path.replace('.', '_').lower()}", tensor, kind, path)
    specs = [*specs[len(slots) :], *specs[: len(slots)]]
    copies |= {node: weights[node.target] for node in module.graph.find_nodes(op="get_attr") if node.users}
    for old, new in copies.items():
        new.meta |= {"custom": copy.copy(old.meta["custom"])} if "custom" in old.meta else {}
    with mode, torch.no_grad():
        _copy_ops(module.graph, graph, copies)
    results = [copies[each] for each in tree_leaves(module.graph.output_node().args[0])]
    graph.output(tuple(results))
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(each.name), None) for each in results]
    return ExportedProgram(
        root=torch.nn.Module(),
        graph=graph,
        graph_signature=ExportGraphSignature(specs, outputs),
        state_dict=stored[InputKind.PARAMETER] | stored[InputKind.BUFFER],
        constants=stored[InputKind.CONSTANT_TENSOR],
        range_constraints={},
        module_call_graph=copy.deepcopy(program.module_call_graph[:1]),
        example_inputs=example,
        verifiers=[TrainingIRVerifier],
    )


def _stored(module: GraphModule) -> dict[InputKind, dict[str, Any]]:
    """The tensors that the graph reads, by kind and path."""
    found: dict[InputKind, dict[str, Any]] = {kind: {} for kind in _PREFIXES}
    buffers = dict(module.named_buffers(remove_duplicate=False))
    for path in (str(node.target) for node in module.graph.find_nodes(op="get_attr") if node.users):
        tensor = operator.attrgetter(path)(module)
        kind = InputKind.BUFFER if path in buffers else InputKind.CONSTANT_TENSOR
        found[InputKind.PARAMETER if isinstance(tensor, torch.nn.Parameter) else kind][path] = tensor
    return found


def _copy_ops(source: Graph, graph: Graph, copies: dict[Node, Node]) -> None:
    """Each gets a fresh fake value."""
    values: dict[Node, Any] = {old: extract_val(new.meta["val"]) for old, new in copies.items()}
    for old in (node for node in source.nodes if node.op == "call_function"):
        op: Any = old.target
        new = copies[old] = graph.node_copy(old, copies.__getitem__)
        new.meta = {key: copy.copy(old.meta[key]) for key in _KEPT_NOTES if key in old.meta}
        args, kwargs = map_arg((old.args, old.kwargs), values.__getitem__)
        values[old] = op(*args, **kwargs)
        new.meta["val"] = extract_val(values[old])  # A later op may change the tensor's shape in place.
