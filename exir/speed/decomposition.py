"""Decomposes an already functional program op by op, tracing each distinct call once.

Lowering calls `run_decompositions` three times, and each call traces the whole model twice. The first makes the
program functional and puts its inputs in their final order, and is left to torch. After that an op's
decomposition depends only on its own arguments, so one trace of the op alone is a template for all equal calls.
Whatever this does not cover (symbolic shapes, control flow, new constants) goes to torch whole.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from executorch.exir._program_utils import _get_updated_graph_signature
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context, _detect_fake_mode_from_gm, _special_op_to_preserve_cia
from torch._functorch._aot_autograd.functional_utils import from_fun, to_fun
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.export import ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.proxy import _COPY_META_FIELDS
from torch.fx.traceback import NodeSource, NodeSourceAction
from torch.utils._pytree import tree_map

from etnpu.exir.seam import Seam, applied
from etnpu.exir.speed.fake_values import Layout, NotStatic, argument_key

logger = logging.getLogger(__name__)

Table = dict[torch._ops.OperatorBase, Callable[..., Any]]

# What torch's own retrace carries from a node to those that replace it.
_INHERITED = (*_COPY_META_FIELDS, "stack_trace", "seq_nr")
_WEIGHT_LABELS = tuple(key for key in _COPY_META_FIELDS if key not in ("custom", "nn_module_stack"))


class NotCovered(Exception):
    """Only a trace of the whole program is sure to give torch's result."""


class _Templates(contextlib.ExitStack):
    """Traces single calls under the conditions of `run_decompositions`, which are set up on first use."""

    def __init__(self, mode: Any, composite: Table, python: Table) -> None:
        super().__init__()
        self._mode, self._composite, self._python = mode, composite, python
        self._traced: dict[Hashable, Graph] = {}

    def decomposes(self, op: Any) -> bool:
        return (
            op in self._python
            or self._composite.get(op, _special_op_to_preserve_cia) is not _special_op_to_preserve_cia
        )

    def of(self, op: Any, arguments: Any, inputs: list[Node]) -> Graph:
        """The graph of `op(*arguments)`, with one placeholder for each of `inputs`."""
        values = [node.meta["val"] for node in inputs]
        position = {node: f"%{index}" for index, node in enumerate(inputs)}
        key = op, argument_key(map_arg(arguments, position.__getitem__)), argument_key(values)
        if key not in self._traced:
            self._traced[key] = self._trace(op, arguments, inputs, values)
        return self._traced[key]

    def _trace(self, op: Any, arguments: Any, inputs: list[Node], values: list[Any]) -> Graph:
        def call(*tensors: torch.Tensor) -> Any:
            functional = dict(zip(inputs, map(to_fun, tensors)))
            args, kwargs = map_arg(arguments, functional.__getitem__)
            return tree_map(from_fun, op(*args, **kwargs))

        if not self._traced:
            self.enter_context(_override_composite_implicit_decomp(self._composite))
            self.enter_context(_ignore_backend_decomps())
            self.enter_context(_compiling_state_context())
        fresh = [Layout.of(value)._replace(requires_grad=False).make(self._mode) for value in values]
        with (
            self._mode,
            torch.no_grad(),
            enable_python_dispatcher(),
            FunctionalTensorMode(export=True, _allow_token_discovery=True),
            torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)),
        ):
            graph = make_fx(call, decomposition_table=self._python)(*fresh).graph
        if graph.find_nodes(op="get_attr"):
            raise NotCovered(f"{op} makes a constant")
        return graph


class _Rewriter:
    def __init__(self, templates: _Templates, mode: Any) -> None:
        self.graph = Graph()
        self._templates, self._mode = templates, mode
        self.new: dict[Node, Any] = {}
        self._relaid: set[Node] = set()  # Old nodes whose new value has another layout.

    def visit(self, node: Node) -> None:
        if node.op in ("placeholder", "output"):
            self.new[node] = self.graph.node_copy(node, self.new.__getitem__)
        elif node.target is operator.getitem and not isinstance(items := self.new[node.args[0]], Node):  # type: ignore[index]
            self._replace(node, items[node.args[1]])
        elif self._templates.decomposes(node.target) or not self._relaid.isdisjoint(node.all_input_nodes):
            self._replace(node, self._expand(node))
        else:
            arguments = map_arg((node.args, node.kwargs), self.new.__getitem__)
            self.new[node] = self._add(node.target, arguments, node, node.meta, node.meta.get("val"))

    def _expand(self, node: Node) -> Any:
        arguments = map_arg((node.args, node.kwargs), self.new.__getitem__)
        inputs = list(dict.fromkeys(self.new[source] for source in node.all_input_nodes))
        template = self._templates.of(node.target, arguments, inputs)
        made = dict(zip(template.find_nodes(op="placeholder"), inputs))
        for step in template.nodes:
            if step.op == "call_function":
                arguments = map_arg((step.args, step.kwargs), made.__getitem__)
                made[step] = self._add(step.target, arguments, node, step.meta, self._value(step, arguments[0]))
        result = template.process_outputs(map_arg(template.output_node().args[0], made.__getitem__))
        if result in inputs and any(user.op == "output" for user in node.users):
            raise NotCovered(f"the output {node.name} becomes another value")
        return result

    def _value(self, step: Node, args: tuple[Any, ...]) -> Any:
        if step.target is operator.getitem:
            return args[0].meta["val"][args[1]]
        return tree_map(lambda v: v if v is None else Layout.of(v).make(self._mode), step.meta.get("val"))

    def _replace(self, node: Node, new: Any) -> None:
        self.new[node] = new
        if isinstance(new, Node) and argument_key(new.meta["val"]) != argument_key(node.meta["val"]):
            self._relaid.add(node)

    def _add(self, target: Any, arguments: Any, source: Node, traced: dict[str, Any], value: Any) -> Node:
        name = None if target is operator.getitem else target.overloadpacket.__name__
        node = self.graph.create_node("call_function", target, *arguments, name=name)
        node.meta.update({key: source.meta[key] for key in _INHERITED if key in source.meta})
        if "custom" in node.meta:
            node.meta["custom"] = copy.copy(node.meta["custom"])
        node.meta["from_node"] = [NodeSource(source, "decompose", NodeSourceAction.CREATE)]
        node.meta["val"] = value
        if "tensor_meta" in traced:
            node.meta["tensor_meta"] = traced["tensor_meta"]
        return node


def _check_covered(program: ExportedProgram) -> None:
    if any(entry.signature and entry.signature.inputs + entry.signature.outputs for entry in program.module_call_graph):
        raise NotCovered("it preserves module call signatures")
    if any(spec.kind in (InputKind.TOKEN, InputKind.CUSTOM_OBJ) for spec in program.graph_signature.input_specs):
        raise NotCovered("it has effects")
    for node in program.graph.nodes:
        if node.op == "output":
            continue
        is_op = isinstance(node.target, torch._ops.OpOverload) and not node.target._schema.is_mutable
        if not (is_op or node.target is operator.getitem or node.op == "placeholder"):
            raise NotCovered(f"{node.name} is not a functional op")
        if node.op != "placeholder" or getattr(node.meta["val"], "constant", None) is None:
            argument_key(node.meta.get("val"))


def _label_weights_as_their_users(program: ExportedProgram, new: dict[Node, Any]) -> None:
    """As torch's retrace does. `get_source_partitions` finds a module's weights by these labels."""
    signature = program.graph_signature
    weights = {*signature.inputs_to_parameters, *signature.inputs_to_buffers}
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in weights:
            for user in sorted(user for user in node.users if user.op == "call_function"):
                new[node].meta.update({key: user.meta[key] for key in _WEIGHT_LABELS if key in user.meta})


def decompose_functional(program: ExportedProgram, composite: Table, python: Table) -> ExportedProgram:
    """`run_decompositions` for a program that it has returned before. Leaves `program` as it is."""
    _check_covered(program)
    mode = _detect_fake_mode_from_gm(program.graph_module)
    with _Templates(mode, composite, python) as templates:
        rewriter = _Rewriter(templates, mode)
        for node in program.graph.nodes:
            rewriter.visit(node)
    _label_weights_as_their_users(program, rewriter.new)
    graph = rewriter.graph
    graph.eliminate_dead_code()
    module = torch.fx.GraphModule(torch.nn.Module(), graph)
    module.meta.update(program.graph_module.meta)
    return ExportedProgram(
        root=module,
        graph=graph,
        graph_signature=_get_updated_graph_signature(program.graph_signature, module),
        state_dict=dict(program.state_dict),
        range_constraints=dict(program.range_constraints),
        module_call_graph=copy.deepcopy(program.module_call_graph),
        example_inputs=program.example_inputs,
        constants=dict(program.constants),
    )


def templated_decomposition() -> contextlib.AbstractContextManager[None]:
    functional: weakref.WeakSet[ExportedProgram] = weakref.WeakSet()

    def extend(stock: Callable[..., ExportedProgram]) -> Callable[..., ExportedProgram]:
        def decompose(program: ExportedProgram, **options: Any) -> ExportedProgram:
            if options["joint_loss_index"] is not None or program.graph_signature.backward_signature is not None:
                return stock(program, **options)
            result = None
            if program in functional and not options["decompose_custom_triton_ops"]:
                try:
                    result = decompose_functional(program, options["cia_to_decomp"], options["python_decomp_table"])
                except (NotCovered, NotStatic, RuntimeError, AssertionError) as reason:
                    # If the program is at fault, torch's trace raises again, naming the node and its source line.
                    logger.debug("Tracing the whole program: %r", reason)
            result = result or stock(program, **options)
            functional.add(result)
            return result

        return decompose

    return applied([Seam("torch.export.exported_program:_decompose_exported_program", extend)])
