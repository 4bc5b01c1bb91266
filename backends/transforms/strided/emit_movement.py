"""Turns movement plans into ATen or edge nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from etnpu.backends.transforms.strided_plan import Limits, plan_read
from etnpu.backends.transforms.strided_plan.movement import Step, reshape, source, steps
from etnpu.backends.transforms.strided_plan.strided_view import View, merge_dims
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.kinds import is_dequantize

aten = torch.ops.aten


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


def read_view(node: Node, view: View, shape: Sequence[int], call: Callable[..., Node], max_rank: int) -> Node:
    """A view of `node` that neither repeats nor interleaves, in this shape, by nodes that `call` adds."""
    merged = View.of_dims(merge_dims(view.dims), view.offset)
    plan = reshape(plan_read(source_of(node), merged, Limits(max_rank, max_table=0)), shape)
    nodes: dict[Step, Node] = {}
    for step in steps(plan):
        nodes[step] = run_step(step, [nodes.get(each, node) for each in step.inputs], call, lambda table: table)
    return nodes.get(plan, node)


class PlanEmitter:
    """Emits each step once. Steps that move dequantized values get a quantize and a dequantize of their own."""

    def __init__(self) -> None:
        self._bare: dict[Step, Node] = {}
        self._requantized: dict[Step, Node] = {}

    def __call__(self, plan: Step, build: Builder, *, requantize: bool = True) -> Node:
        """The node for `plan`. Without `requantize`, the caller quantizes the last step."""
        for step in steps(plan, done=self._bare):
            inputs = [self._value(x, build) for x in step.inputs]
            self._bare[step] = run_step(step, inputs, build, lambda table: build.constant(table, "indices"))
        return self._value(plan, build) if requantize or plan.op == "source" else self._bare[plan]

    def _value(self, step: Step, build: Builder) -> Node:
        if step.op == "source":
            return step.args[0]
        if step not in self._requantized:
            node = self._bare[step]
            inputs = [self._value(x, build) for x in step.inputs]
            if all(is_dequantize(x) and x.args[1:] == inputs[0].args[1:] for x in inputs):
                node = build.encode(node, Encoding.of(inputs[0]))
            self._requantized[step] = node
        return self._requantized[step]
