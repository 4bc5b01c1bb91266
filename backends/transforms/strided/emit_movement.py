"""Turns movement plans into ATen or edge nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from torch.fx import Node

from etnpu.backends.transforms.rewrite.emitter import Emitter
from etnpu.backends.transforms.strided.movement import Step, source, steps

aten = torch.ops.aten

_EDGE_NAMES = {"reshape": "view_copy", "slice": "slice_copy", "permute": "permute_copy", "expand": "expand_copy"}
_QUANTIZE = "quantized_decomposed::quantize_per_tensor"
_DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor"


def run_step(step: Step, inputs: list[Any], call: Callable[..., Any], constant: Callable[[torch.Tensor], Any]) -> Any:
    """One step as `call(aten_op, *args)`, which may add a node or compute a tensor."""
    match step.op:
        case "reshape":
            return call(aten.reshape.default, inputs[0], list(step.shape))
        case "expand":
            return call(aten.expand.default, inputs[0], list(step.shape))
        case "slice":
            return call(aten.slice.Tensor, inputs[0], *step.args)
        case "permute":
            return call(aten.permute.default, inputs[0], *step.args)
        case "cat":
            return call(aten.cat.default, inputs, *step.args)
        case _:
            axis, table = step.args
            indices = constant(torch.from_numpy(table.addresses()).to(torch.int32))
            return call(aten.index_select.default, inputs[0], axis, indices)


def source_of(node: Node) -> Step:
    return source(node.meta["val"].shape, node)


def is_edge(node: Node) -> bool:
    producer = node.all_input_nodes[0] if node.target is operator.getitem else node
    return isinstance(producer.target, EdgeOpOverload)


def is_quantize(node: Node) -> bool:
    return _schema_name(node) == _QUANTIZE


def is_dequantize(node: Node) -> bool:
    return _schema_name(node) == _DEQUANTIZE


class DialectEmitter(Emitter):
    """Takes ATen ops, and emits their edge forms in the place of an edge node."""

    def __call__(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        if is_edge(self.original) and isinstance(op, torch._ops.OpOverload):
            name = op.overloadpacket.__name__
            packet = getattr(getattr(exir_ops.edge, op.namespace), _EDGE_NAMES.get(name, name))
            op = getattr(packet, op._overloadname)
        return super().__call__(op, *args, **kwargs)


class PlanEmitter:
    """Emits each step once. Steps that move dequantized values get a quantize and a dequantize of their own."""

    def __init__(self) -> None:
        self._bare: dict[Step, Node] = {}
        self._requantized: dict[Step, Node] = {}

    def __call__(self, plan: Step, emit: Emitter, *, requantize: bool = True) -> Node:
        """The node for `plan`. Without `requantize`, the caller quantizes the last step."""
        for step in steps(plan, done=self._bare):
            inputs = [self._value(x, emit) for x in step.inputs]
            self._bare[step] = run_step(step, inputs, emit, lambda table: emit.constant(table, "indices"))
        return self._value(plan, emit) if requantize or plan.op == "source" else self._bare[plan]

    def _value(self, step: Step, emit: Emitter) -> Node:
        if step.op == "source":
            return step.args[0]
        if step not in self._requantized:
            node = self._bare[step]
            inputs = [self._value(x, emit) for x in step.inputs]
            if all(is_dequantize(x) and x.args[1:] == inputs[0].args[1:] for x in inputs):
                node = requantized(node, inputs[0], emit)
            self._requantized[step] = node
        return self._requantized[step]


def requantized(node: Node, dequantize: Node, emit: Emitter) -> Node:
    """`node` through a quantize and a dequantize with the encoding of `dequantize`."""
    overload = dequantize.target._schema.overload_name or "default"  # type: ignore[union-attr]
    quantize = getattr(torch.ops.quantized_decomposed.quantize_per_tensor, overload)
    codes = emit(quantize, node, *dequantize.args[1:])
    return emit(dequantize.target, codes, *dequantize.args[1:], **dequantize.kwargs)  # type: ignore[arg-type]


def _schema_name(node: Node) -> str | None:
    schema = getattr(node.target, "_schema", None)
    return schema and schema.name
