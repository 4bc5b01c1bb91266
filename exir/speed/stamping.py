"""Builds a decomposed graph from templates, with the metadata that a trace of the whole graph would give."""

from __future__ import annotations

import collections
import copy
import functools
import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate
from torch.fx.traceback import NodeSource, NodeSourceAction

from etnpu._compat.private.torch import COPY_META_FIELDS, OpOverload, has_effects
from etnpu.exir.speed.buffer_values import BufferValues
from etnpu.exir.speed.fake_values import Layout, is_per_tensor_quantization
from etnpu.exir.speed.op_templates import NotCovered, Template, Templates

_INHERITED = (*COPY_META_FIELDS, "stack_trace", "seq_nr")


def check_static(node: Node) -> None:
    """Raises unless `node` is an op call, or an item of one, that gives only tensors of static shape."""
    if not isinstance(node.target, OpOverload) and node.target is not operator.getitem:
        raise NotCovered(f"{node.name} is not an op")
    if has_effects(node.target):
        raise NotCovered(f"{node.name} has an effect")
    map_aggregate(node.meta.get("val"), lambda value: value is None or Layout.of(value))


class Stamper:
    """`new` maps each old node to its node in `graph`, or to the list of nodes that its items became."""

    def __init__(self, templates: Templates, mode: Any) -> None:
        self.graph = Graph()
        self.new: dict[Node, Any] = {}
        self._templates, self._mode = templates, mode
        self._unshared: set[Node] = set()  # Results of which no view exists, and that are no view.
        self._calls: collections.Counter[Any] = collections.Counter()
        self.buffers = BufferValues()

    def lookup(self, node: Node) -> Any:
        if node not in self.new:
            raise NotCovered(f"{node.name} is no tensor of the program")
        return self.buffers.current(self.new[node])

    def keep(self, node: Node) -> None:
        """Copies a node whose op and inputs are unchanged."""
        self._calls[node.target] += 1
        arguments = map_arg((node.args, node.kwargs), self.lookup)
        traced = {**node.meta, "original_aten": node.target}
        self.new[node] = self._add(node.target, arguments, node, traced, node.meta.get("val"))

    def expand(self, node: Node, source: Node) -> None:
        """Adds the decomposition of `node`, labelled as coming from `source`."""
        for operand in node.all_input_nodes:
            self.buffers.refresh(self.new.get(operand), functools.partial(self._repeat, source, node))
        args, kwargs = map_arg((node.args, node.kwargs), self.lookup)
        if node.target is operator.getitem:
            self.new[node] = operator.getitem(*args)
            return
        self._calls[node.target] += 1
        inputs = {new: _traced_layout(new) for new in map(self.lookup, node.all_input_nodes)}
        template = self._templates.of(node.target, (args, kwargs), inputs)
        written = [list(inputs)[index] for index in template.writes]
        writes_buffer = bool(written) and written == [*args[:1]] and self.buffers.is_written_by(node.target, args[0])
        if written and not writes_buffer:
            self._check_write_is_local(node, written)
        made = dict(zip(template.graph.find_nodes(op="placeholder"), inputs))
        steps = [step for step in template.graph.nodes if step.op == "call_function"]
        for step in steps:
            arguments = map_arg((step.args, step.kwargs), made.__getitem__)
            if is_per_tensor_quantization(node.target):  # The template has another call's scale.
                arguments = _with_own_encoding(arguments, args, template)
            made[step] = self._add(step.target, arguments, source, step.meta, self._value(step, arguments[0]), node)
        if template.shares_storage:
            self._unshared.difference_update(inputs)
        else:
            self._unshared.update(made[step] for step in steps if not getattr(step.target, "is_view", False))
        self.new[node] = map_arg(template.graph.output_node().args[0], made.__getitem__)
        if writes_buffer:
            self.buffers.write(args[0], self.new[node])  # type: ignore[arg-type]
        elif template.shares_storage:
            self.buffers.note_views([made[step] for step in steps])

    def _repeat(self, source: Node, call: Node, steps: Sequence[Node], base: Node) -> Node:
        """Adds a chain of views again, on another tensor."""
        labels: dict[str, Any] = {
            key: steps[-1].meta[key] for key in ("stack_trace", "custom") if key in steps[-1].meta
        }
        for step in steps:
            value = Layout.of(step.meta["val"]).make(self._mode)
            base = self._add(step.target, ((base, *step.args[1:]), step.kwargs), source, step.meta, value, call)
            base.meta.update(labels, is_functional_regenerated=True)
        return base

    def _check_write_is_local(self, node: Node, written: list[Node]) -> None:
        """An in-place op is a pure one if nothing else can see the tensor that it writes."""
        first: Any = node.args[0]
        is_local = written == [self.new.get(first)] and written[0] in self._unshared and max(first.users) is node
        # A block's operand or result has a second name, whose later uses `users` does not show.
        if not is_local or first.op == "placeholder" or first.target is operator.getitem:
            raise NotCovered(f"{node.name} writes to a tensor that is visible elsewhere")

    def _value(self, step: Node, args: tuple[Any, ...]) -> Any:
        if step.target is operator.getitem:
            return args[0].meta["val"][args[1]]
        value = step.meta.get("val")
        if isinstance(value, tuple | list):
            return type(value)(item if item is None else Layout.of(item).make(self._mode) for item in value)
        return value if value is None else Layout.of(value).make(self._mode)

    def _add(
        self, target: Any, arguments: Any, source: Node, traced: dict[str, Any], value: Any, call: Node | None = None
    ) -> Node:
        name = None if target is operator.getitem else target.overloadpacket.__name__
        args, kwargs = arguments
        node = self.graph.create_node("call_function", target, args, kwargs, name)
        meta = node.meta
        meta.update({key: source.meta[key] for key in _INHERITED if key in source.meta})
        meta.update({key: traced[key] for key in ("tensor_meta", "original_aten") if key in traced})
        meta.update(val=value, from_node=[NodeSource(source, "decompose", NodeSourceAction.CREATE)])
        if "custom" in meta:
            meta["custom"] = copy.copy(meta["custom"])
        meta.setdefault("nn_module_stack", {})
        if "torch_fn" not in meta and call is not None:
            op: Any = call.target
            meta["torch_fn"] = f"{op.__name__}_{self._calls[op]}", f"{type(op).__name__}.{op.__name__}"
        return node


def _traced_layout(node: Node) -> Layout:
    """Values in a graph are detached, but during the trace a weight and its views require gradients."""
    base: Any = node
    while base.target is operator.getitem or getattr(base.target, "is_view", False):
        if str(base.meta.get("original_aten")) == "aten.detach.default":  # FX stores a copy of the op.
            break
        base = base.args[0]
    requires_grad = base.op == "placeholder" and base.meta["val"].requires_grad
    return Layout.of(node.meta["val"])._replace(requires_grad=requires_grad)


def _with_own_encoding(arguments: Any, own: tuple[Any, ...], template: Template) -> Any:
    ops = [step.target for step in template.graph.nodes if step.op == "call_function"]
    if len(ops) != 1 or not is_per_tensor_quantization(ops[0]) or len(own) < 3:
        raise NotCovered("a Q or DQ is decomposed")
    args, kwargs = arguments
    return (args[0], float(own[1]), own[2], *args[3:]), kwargs
