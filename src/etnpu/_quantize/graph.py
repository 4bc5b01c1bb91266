"""The float graph that a plan speaks of, and the steps from it to a Q/DQ model."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from etnpu._compat.private.torch import names_in_use
from etnpu._quantize.grids import OnGrid, impose
from etnpu.backends.transforms.precision.biases import make_room_for_biases
from etnpu.backends.transforms.precision.scaling import drop_if_unused
from etnpu.backends.transforms.regions import inline_regions
from etnpu.exir.graph.aliases import Aliases
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.op import Op, is_float_tensor
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten

Place = tuple[str, str | None]  # A node's name, and that of a reader, or None for its own result.


def plain_graph(program: ExportedProgram) -> GraphModule:
    """`program` as a module that shares its weights, without regions and idle ops."""
    module = copy_without_weights(program).module(check_guards=False)
    inline_regions(module)
    stored = Stored(module, is_written=Aliases(module.graph).writes)
    for node in list(module.graph.nodes):
        _simplify(Op(node, stored))
    module.recompile()
    return module


def float_graph(module: GraphModule, quantizer: Quantizer) -> GraphModule:
    """`module` after the rewrites with which the backend's quantizer starts."""
    return prepare_pt2e(module, _Stage(quantizer, annotates=False))


def copy_graph(module: GraphModule) -> GraphModule:
    """A module with its own graph and state, the same node names, and the same weights."""
    aliases = Aliases(module.graph)
    stored = Stored(module, is_written=aliases.writes)
    weights = (stored.tensor(node) for node in module.graph.find_nodes(op="get_attr") if stored.is_weight(node))
    duplicate = copy.deepcopy(module, {id(weight): weight for weight in weights if weight is not None})
    for ours, theirs in zip(duplicate.graph.nodes, module.graph.nodes):
        rename(ours, theirs.name)
    return duplicate


def rename(node: Node, name: str) -> Node:
    """Gives a new node a name that does not depend on what else was rewritten, for plans to use."""
    node.name = name
    names_in_use(node.graph).add(name)
    return node


@dataclasses.dataclass
class Observed:
    """A calibrated module, ready for `convert_pt2e`."""

    module: GraphModule
    observers: dict[Place, Any]
    annotated: GraphModule  # Its float twin, with the nodes that annotating added.


def observe(
    module: GraphModule, quantizer: Quantizer, calibrate: Callable[[GraphModule], None], grids: Mapping[Place, OnGrid]
) -> Observed:
    """Takes `module` over, which must be a copy of a float graph. `grids` are of weights that came quantized."""
    stage = _Stage(quantizer, annotates=True)
    prepared = prepare_pt2e(module, stage)
    calibrate(prepared)
    for place, grid in grids.items():
        impose(stage.observers.get(place), grid)
    make_room_for_biases(prepared)  # Before `convert_pt2e` would, for the simulation.
    return Observed(prepared, stage.observers, stage.annotated[0])


class _Stage(Quantizer):
    """One half of a quantizer's work, so that many annotations can share one run of its rewrites."""

    def __init__(self, quantizer: Quantizer, *, annotates: bool) -> None:
        self._quantizer, self._annotates = quantizer, annotates
        self.observers: dict[Place, Any] = {}
        self.annotated: list[GraphModule] = []

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        return model if self._annotates else self._quantizer.transform_for_annotation(model)

    def annotate(self, model: GraphModule) -> GraphModule:
        return self._quantizer.annotate(model) if self._annotates else model

    def validate(self, model: GraphModule) -> None:
        if self._annotates:
            self._quantizer.validate(model)

    def prepare_obs_or_fq_callback(self, model: GraphModule, edge_or_node_to_obs_or_fq: dict[Any, Any]) -> None:
        if self._annotates:
            self.annotated.append(copy_graph(model))
        for key, observer in edge_or_node_to_obs_or_fq.items():
            place = (key.name, None) if isinstance(key, Node) else (key[0].name, key[1].name)
            self.observers.setdefault(place, observer)  # The bodies of loops come later, with names of their own.


def _simplify(op: Op) -> None:
    node = op.node
    if op.is_(aten._assert_tensor_metadata):
        node.graph.erase_node(node)
    elif op.is_(aten.dropout) and not op["train"]:
        Builder(node).replace_with(op["input"])
    elif _changes_nothing(op):
        Builder(node).replace_with(op["self"])
    elif op.is_(aten.addmm.default) and op["alpha"] == op["beta"] == 1 and op.operand("self").shape == op.shape[1:]:
        _as_linear(op, op["mat1"], op.operand("mat2"), op["self"])
    elif op.is_(aten.mm.default, aten.matmul.default):
        _as_linear(op, op.args[0], Op(op.args[1], op.stored))


def _as_linear(op: Op, x: Node, right: Op, *bias: Node) -> None:
    """Only a linear layer gets a scale for each channel of its weight."""
    if right.constant is not None and right.rank == 2 and op.dtype.is_floating_point:
        build = Builder(op.node)
        build.replace_with(build(aten.linear.default, x, build.constant(right.constant.t().contiguous()), *bias))
        drop_if_unused(right.node)


def _changes_nothing(op: Op) -> bool:
    """A product with 1 or a cast to the same type would only round the values once more."""
    is_idle = op.is_(aten.to) or (op.is_(aten.mul.Tensor) and op["other"] == 1)
    if not is_idle or not is_float_tensor(op["self"]) or op.source.dtype != op.dtype or op.get("memory_format"):
        return False
    is_written = any(map(op.stored.is_written, (op.node, op["self"])))
    return not is_written and all(user.op != "output" for user in op.node.users)
