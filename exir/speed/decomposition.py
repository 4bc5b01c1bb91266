"""Decomposes a program that `run_decompositions` has just returned, without tracing it again.

Lowering calls `run_decompositions` three times. After the first the program is functional and its inputs are in
their final order, so only the ops in the table and the nodes edited since can change, and each by a template.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.private.exir import get_updated_graph_signature
from etnpu._compat.private.torch import (
    COPY_META_FIELDS,
    OpOverload,
    compiling_state_context,
    detect_fake_mode_from_gm,
    ignore_backend_decomps,
    override_composite_implicit_decomp,
    schema_of,
    special_op_to_preserve_cia,
)
from etnpu.exir.speed.fake_values import Layout
from etnpu.exir.speed.op_templates import REASONS_TO_TRACE_WHOLE, NotCovered, Table, Templates
from etnpu.exir.speed.stamping import Stamper, check_static

logger = logging.getLogger(__name__)

_WEIGHT_LABELS = tuple(key for key in COPY_META_FIELDS if key not in ("custom", "nn_module_stack"))


class Snapshot:
    """A graph's nodes as they were traced. FX replaces a node's `args` and `kwargs` on any edit to them."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        self._traced = {node: self._parts(node) for node in graph.nodes}

    def is_edited(self, node: Node) -> bool:
        return node not in self._traced or any(map(operator.is_not, self._traced[node], self._parts(node)))

    def has_traced_layout(self, node: Node, new: Any) -> bool:
        """Whether `new` can stand for `node` with no change to what the users of `node` compute."""
        if not isinstance(new, Node) or node not in self._traced:
            return False
        return Layout.of(new.meta["val"]) == Layout.of(self._traced[node][-1])

    @staticmethod
    def _parts(node: Node) -> tuple[Any, ...]:
        return node.target, node.args, node.kwargs, node.meta.get("val")


def decompose_functional(
    program: ExportedProgram, traced: Snapshot, composite: Table, python: Table
) -> ExportedProgram:
    """`run_decompositions` with the two halves of its table. Leaves `program` as it is."""
    _check_covered(program, traced)
    ops = {*python, *(op for op, rule in composite.items() if rule is not special_op_to_preserve_cia)}
    changing = {node for node in program.graph.nodes if node.target in ops or traced.is_edited(node)}
    # A trace unpacks every item of a result anew, and even the unused ones take up names.
    changing.update(node.args[0] for node in program.graph.find_nodes(op="call_function", target=operator.getitem))
    stamper = Stamper(Templates(python), detect_fake_mode_from_gm(program.graph_module))
    with contextlib.ExitStack() as conditions:
        if changing:
            conditions.enter_context(override_composite_implicit_decomp(composite))
            conditions.enter_context(ignore_backend_decomps())
            conditions.enter_context(compiling_state_context())
        _rewrite(program.graph, traced, stamper, changing)
    _label_weights_as_their_users(program, stamper.new)
    stamper.graph.eliminate_dead_code()
    module = torch.fx.GraphModule(torch.nn.Module(), stamper.graph)
    module.meta.update(program.graph_module.meta)
    return ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=get_updated_graph_signature(program.graph_signature, module),
        state_dict=dict(program.state_dict),
        range_constraints=dict(program.range_constraints),
        module_call_graph=copy.deepcopy(program.module_call_graph),
        example_inputs=program.example_inputs,
        constants=dict(program.constants),
    )


def _check_covered(program: ExportedProgram, traced: Snapshot) -> None:
    if any(entry.signature and entry.signature.inputs + entry.signature.outputs for entry in program.module_call_graph):
        raise NotCovered("it preserves module call signatures")
    if program.graph_signature.user_inputs_to_mutate:
        raise NotCovered("it writes to an input, for which each trace adds a copy")
    for node in program.graph.nodes:
        if node.op == "placeholder":
            Layout.of(node.meta.get("val"))
        elif node.op != "output":
            check_static(node)
        if traced.is_edited(node) and (node.op != "call_function" or _writes(node)):
            raise NotCovered(f"{node.name} changes the inputs or outputs, or works in place")


def _writes(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def _rewrite(graph: torch.fx.Graph, traced: Snapshot, stamper: Stamper, changing: set[Node]) -> None:
    moved: set[Node] = set()  # Nodes whose new value has another layout, or is a list of nodes.
    for node in graph.nodes:
        if node.op != "call_function":
            stamper.new[node] = stamper.graph.node_copy(node, stamper.new.__getitem__)
        elif node not in changing and moved.isdisjoint(node.all_input_nodes):
            stamper.keep(node)
        else:
            stamper.expand(node, node)
            new = stamper.new[node]
            if not traced.has_traced_layout(node, new):
                moved.add(node)
            is_old_value = node.target is not operator.getitem and new in map(stamper.new.get, node.all_input_nodes)
            if is_old_value and any(user.op == "output" for user in node.users):
                raise NotCovered(f"the output {node.name} becomes another value")


def _label_weights_as_their_users(program: ExportedProgram, new: dict[Node, Any]) -> None:
    """As torch's trace does. `get_source_partitions` finds a module's weights by these labels."""
    signature = program.graph_signature
    weights = {*signature.inputs_to_parameters, *signature.inputs_to_buffers}
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in weights:
            for user in sorted(user for user in node.users if user.op == "call_function"):
                new[node].meta.update({key: user.meta[key] for key in _WEIGHT_LABELS if key in user.meta})


def from_templates(stock: Callable[..., ExportedProgram]) -> Callable[..., ExportedProgram]:
    functional: weakref.WeakKeyDictionary[ExportedProgram, Snapshot] = weakref.WeakKeyDictionary()

    def decompose(program: ExportedProgram, **options: Any) -> ExportedProgram:
        if options["joint_loss_index"] is not None or program.graph_signature.backward_signature is not None:
            return stock(program, **options)
        result = None
        if program in functional and not options["decompose_custom_triton_ops"]:
            tables = options["cia_to_decomp"], options["python_decomp_table"]
            try:
                result = decompose_functional(program, functional[program], *tables)
            except REASONS_TO_TRACE_WHOLE as reason:
                logger.debug("Tracing the whole program: %r", reason)
        result = result or stock(program, **options)
        functional[result] = Snapshot(result.graph)
        return result

    return decompose
