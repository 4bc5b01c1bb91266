"""Replaces the trace inside `run_decompositions` by templates, and leaves the rest of the work to torch.

torch runs the whole model twice there, to find what it mutates and then to trace it. If no op writes to a tensor
that anything else can see, or only to a whole buffer, each op's trace depends only on its own arguments.
"""

from __future__ import annotations

import logging
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from etnpu._compat.private.torch import (
    GraphSignature,
    detect_fake_mode,
    extract_tensor_metadata,
    tree_leaves,
    tree_structure,
)
from etnpu.exir.speed.fake_values import Layout
from etnpu.exir.speed.gate import Function, Gate
from etnpu.exir.speed.op_templates import REASONS_TO_TRACE_WHOLE, NotCovered, Table, Templates
from etnpu.exir.speed.stamping import Stamper, check_static

logger = logging.getLogger(__name__)

_GUARDS = "_guards_fn"  # Checks the inputs against those of the export, which they are.


def functionalize(module: GraphModule, args: Any, python: Table) -> tuple[GraphModule, GraphSignature]:
    """What AOTAutograd exports for `module`, whose weights are already fake: weights first, then `args`."""
    _check_covered(module)
    parameters: dict[Any, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    buffers: dict[Any, torch.Tensor] = dict(module.named_buffers(remove_duplicate=False))
    weights, user_inputs = {**parameters, **buffers}, tree_leaves(args)
    mode = detect_fake_mode()
    stamper = Stamper(Templates(python), mode)
    tensors = [*weights.values(), *user_inputs]
    inputs = [_placeholder(stamper.graph, index, tensor, mode) for index, tensor in enumerate(tensors)]
    by_tensor = dict(zip(map(id, tensors), inputs))  # Of tied weights the last stands for all, as in torch's trace.
    for node, tensor in zip(module.graph.find_nodes(op="placeholder"), user_inputs, strict=True):
        stamper.new[node] = by_tensor[id(tensor)]
    stamper.buffers.track(by_tensor[id(tensor)] for tensor in buffers.values())
    for node in module.graph.find_nodes(op="get_attr"):
        if node.target in weights:
            stamper.new[node] = by_tensor[id(weights[node.target])]
    outputs = tree_leaves(_stamp(module, stamper, None))
    if not all(isinstance(output, Node) and output.op != "placeholder" for output in outputs):
        raise NotCovered("an output is an input or a constant")
    new_values = stamper.buffers.new_values(outputs)
    written = {new_values[node]: name for node, name in zip(inputs, weights) if node in new_values}
    stamper.graph.output((*written, *outputs))
    stamper.graph.eliminate_dead_code()
    names: list[Any] = [node.name for node in inputs]
    signature = GraphSignature(
        parameters=list(parameters),
        buffers=list(buffers),
        user_inputs=names[len(weights) :],
        user_outputs=[node.name for node in outputs],
        inputs_to_parameters=dict(zip(names, parameters)),
        inputs_to_buffers=dict(zip(names[len(parameters) :], buffers)),
        buffers_to_mutate={node.name: name for node, name in written.items()},  # type: ignore[misc]
        parameters_to_mutate={},
        user_inputs_to_mutate={},
        in_spec=tree_structure((args, {})),
        out_spec=tree_structure(outputs),
        backward_signature=None,
        input_tokens=[],
        output_tokens=[],
    )
    return GraphModule(torch.nn.Module(), stamper.graph), signature


def _region(node: Node) -> tuple[GraphModule, tuple[Any, ...]] | None:
    """The body and operands of a block that turns off gradients or autocast, both of which are off already."""
    higher_order = torch.ops.higher_order
    if node.target is higher_order.wrap_with_set_grad_enabled and node.args[0] is False:
        body, *operands = node.args[1:]
    elif node.target is higher_order.wrap_with_autocast and node.args[2] is False:
        body, *operands = node.args[4:]
    else:
        return None
    return operator.attrgetter(body.target)(node.graph.owning_module), tuple(operands)  # type: ignore[union-attr, arg-type]


def _check_covered(module: GraphModule) -> None:
    if torch.is_autocast_enabled("cpu"):
        raise NotCovered("autocast is on")
    for node in module.graph.nodes:
        if region := _region(node):
            _check_covered(region[0])
        elif node.op not in ("placeholder", "get_attr", "output") and node.target != _GUARDS:
            check_static(node)


def _placeholder(graph: Graph, index: int, tensor: Any, mode: Any) -> Node:
    node = graph.placeholder(f"arg{index}_1")
    value = Layout.of(tensor)._replace(requires_grad=False).make(mode).requires_grad_(tensor.requires_grad)
    node.meta.update(val=value, tensor_meta=extract_tensor_metadata(value))
    return node


def _stamp(module: GraphModule, stamper: Stamper, enclosing: Node | None) -> Any:
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        if region := _region(node):
            body, operands = region
            stamper.new.update(zip(body.graph.find_nodes(op="placeholder"), map_arg(operands, stamper.lookup)))
            stamper.new[node] = _stamp(body, stamper, enclosing or node)
        else:
            stamper.expand(node, enclosing or node)
    return map_arg(module.graph.output_node().args[0], stamper.lookup)


def export_from_templates(
    _is_open: bool, stock: Function, stack: Any, module: GraphModule, args: Any, **options: Any
) -> Any:
    if not options["kwargs"]:
        try:
            return functionalize(module, args, options["decompositions"] or {})
        except REASONS_TO_TRACE_WHOLE as reason:
            logger.debug("Tracing the whole program: %r", reason)
    return stock(stack, module, args, **options)


def while_decomposing(gate: Gate[bool], stock: Function) -> Function:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        with gate.holding(True):
            return stock(*args, **kwargs)

    return decompose
