"""Does not compute the rows that are only sliced away, such as the logits of all tokens but the last.

    linear(norm(x))[:, -1]  ->  linear(norm(x[:, -1:]))[:, 0]

The ops keep their nodes, and so their names in a plan.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.exir.backend.resplit import find_regions
from etnpu.exir.graph.aliases import is_written_back, recompute, written_by
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op, has_dynamic_size, is_float_tensor, is_tensor, set_value, shape_of
from etnpu.exir.graph.reasons import is_pinned

aten = torch.ops.aten

_NORMS = aten.layer_norm, aten.rms_norm
_LEAST_PRODUCTS = 2**12


class Part(NamedTuple):
    dim: int  # Counted from the end, as broadcasting does.
    start: int
    end: int


class NarrowWork(PassBase):
    """For a graph without writes in place. `DecomposeAsStrided` must have run, since strides change."""

    def call(self, graph_module: GraphModule) -> PassResult:
        graph = graph_module.graph
        if any(written_by(node) and not is_written_back(node.args[0]) for node in graph.nodes):
            return PassResult(graph_module, False)
        wanted: dict[Node, Part] = {}
        for node in reversed(graph.nodes):
            parts = {_part_read(Op(user), node, wanted) for user in node.users if not _is_check(user)}
            if len(parts) == 1 and (part := parts.pop()) and _works_by_rows(Op(node), part):
                wanted[node] = part
        narrowed = _around_layers(wanted)
        for node in narrowed:
            _narrow(node, wanted[node], narrowed)
        if narrowed:
            graph_module.recompile()
        return PassResult(graph_module, bool(narrowed))


def _is_check(node: Node) -> bool:
    return is_op(node, aten._assert_tensor_metadata)


def _part_read(reader: Op, operand: Node, wanted: Mapping[Node, Part]) -> Part | None:
    if part := wanted.get(reader.node):
        return part if _has_rows(reader, operand, part) else None
    if (
        not reader.is_(aten.slice.Tensor, aten.select.int)
        or has_dynamic_size(reader.node)
        or reader.get("step", 1) != 1
    ):
        return None
    (dim,), rank = reader.dims, reader.source.rank
    places = range(reader.source.shape[dim])
    chosen = places[reader["start"] : reader["end"]] if "step" in reader else places[reader["index"] :][:1]
    return Part(dim - rank, chosen.start, chosen.stop) if 0 < len(chosen) < len(places) else None


def _has_rows(reader: Op, operand: Node, part: Part) -> bool:
    if reader.is_(aten.linear, *_NORMS) and operand is not reader["input"]:
        return False
    return is_tensor(operand) and len(shape_of(operand)) >= -part.dim and shape_of(operand)[part.dim] > 1


def _works_by_rows(op: Op, part: Part) -> bool:
    if not op.aten or not is_float_tensor(op.node) or has_dynamic_size(op.node) or is_pinned(op.node):
        return False
    if op.is_(aten.linear, *_NORMS):
        is_apart = op.args[:2].count(op["input"]) == 1 and op.source.rank == op.rank
        return is_apart and -part.dim > len(op.get("normalized_shape", [0]))
    if op.is_(aten.mean.dim):
        return bool(op["keepdim"]) and op.rank + part.dim not in op.dims
    return op.is_(Kind.POINTWISE | Kind.COPY | Kind.CAST) or (op.is_(aten.dropout) and not op["train"])


def _around_layers(wanted: Mapping[Node, Part]) -> dict[Node, None]:
    """In graph order. Without a large layer among them, narrowing cheap ops would save less than the slices cost."""
    regions = find_regions(wanted, lambda *_: True)
    return dict.fromkeys(sorted(node for each in regions if any(map(_is_costly, map(Op, each))) for node in each))


def _is_costly(op: Op) -> bool:
    return op.is_(aten.linear) and op.value.numel() * op.source.shape[-1] >= _LEAST_PRODUCTS


def _narrow(node: Node, part: Part, narrowed: Collection[Node]) -> None:
    op, build = Op(node), Builder(node)
    for operand in node.all_input_nodes:
        if operand not in narrowed and _has_rows(op, operand, part):
            twins = (user for user in operand.users if user < node and _part_read(Op(user), operand, {}) == part)
            earlier = next((each for each in twins if is_op(each, aten.slice)), None)
            node.replace_input_with(
                operand, earlier or build.cut(operand, len(shape_of(operand)) + part.dim, *part[1:])
            )
    set_value(node, recompute(node))
    for user in [user for user in node.users if user not in narrowed]:
        if _is_check(user):
            node.graph.erase_node(user)
        else:
            Builder(user).update(**({"start": 0, "end": part.end - part.start} if "step" in Op(user) else {"index": 0}))
            set_value(user, recompute(user))
