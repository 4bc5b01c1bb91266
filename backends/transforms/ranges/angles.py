"""Keeps the angles that come from an integer, such as a position or a time step, within a turn or two.

`position * rate` soon outgrows fp16's 11 bits and any calibrated range. So each digit of the position looks its share
of the angle up in a table, which was reduced to one turn in float64:

    cos(position * rates)  ->  cos(high[position // 1024] + low[position % 1024])
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, cast

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu._compat.private.torch import unset_fake_temporarily
from etnpu.backends.transforms.ranges.bounds import ORDINARY, Bounds, Range
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.builder import Builder, erase_unused
from etnpu.exir.graph.kinds import Kind, is_op, mutates
from etnpu.exir.graph.op import Op, dtype_of, is_float_tensor, is_integer, is_static, is_tensor, shape_of
from etnpu.exir.graph.provenance import get_note, set_note
from etnpu.exir.graph.stored import Stored
from etnpu.exir.partition import constant_only_nodes

aten = torch.ops.aten

_BASE = 1024
_SMALL = 8.0  # An angle that stays under this is held well as it is.
_MOST_RATES = 4096
_MOVES = Kind.MOVE | Kind.COPY | Kind.CAST | Kind.JOIN
_LINEAR = {"mul", "div", "add", "sub", "rsub", "neg", "outer", "einsum", "linear"}
_TABLE = "etnpu_angle_table"


@dataclasses.dataclass(frozen=True)
class Angles:
    """`node` is `counts.flatten()[picks][:, None] * rates + phases`, in the shape that its dims have in `order`."""

    node: Node
    counts: Node
    ops: list[Node]  # Those between the two.
    picks: Tensor
    rates: Tensor
    phases: Tensor
    order: list[int]


class ReduceAngles(PassBase):
    def __init__(self, edge_program: ExportedProgram | None = None) -> None:
        self.edge_program = edge_program

    def call(self, graph_module: GraphModule) -> PassResult:
        stored = stored_values(graph_module, self.edge_program)
        found = find_angles(graph_module, stored)
        bounds = Bounds(graph_module, stored) if found else None
        wide = [(each, bounds[each.counts]) for each in found] if bounds else []
        wide = [
            (each, r)
            for each, r in wide
            if r.peak * float(each.rates.abs().max()) + float(each.phases.abs().max()) > _SMALL
        ]
        for angles, counts in wide:
            _look_up(angles, counts)
        if wide:
            graph_module.recompile()
        return PassResult(graph_module, bool(wide))


def is_angle_lookup(node: Node) -> bool:
    return bool(get_note(node, _TABLE)) and is_op(node, Kind.LOOKUP)


def find_angles(module: GraphModule, stored: Stored) -> list[Angles]:
    waves = [node for node in module.graph.nodes if is_op(node, aten.sin, aten.cos) and is_float_tensor(node.args[0])]
    if not waves:
        return []
    constants = {
        *constant_only_nodes(module.graph.nodes, stored.is_weight),
        *filter(stored.is_weight, module.graph.nodes),
    }
    found, pending, seen = list[Angles](), [node.all_input_nodes[0] for node in waves], set(constants)
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        # An angle that is only moved from here on is reduced before that, in a smaller table.
        is_moved = is_op(node, _MOVES) and all(map(is_float_tensor, node.all_input_nodes))
        if is_moved and _leads_only_to_waves(node):
            pending += node.all_input_nodes
        else:
            found += filter(None, [_as_angles(node, constants, stored)])
    return found


def _as_angles(node: Node, constants: set[Node], stored: Stored) -> Angles | None:
    """It runs the ops on trial values, so any way of writing a product will do."""
    ops, sources, pending = set(), set(), [node]
    while pending:
        op = Op(pending.pop())
        if op.node in constants or op.node in ops:
            continue
        if not is_tensor(op.node) or not is_static(op.value):
            return None
        if is_integer(op.dtype):
            sources.add(op.node)
        elif (
            op.dtype.itemsize >= 4
            and not mutates(op.node)
            and (op.is_(_MOVES | Kind.MATMUL) or op.base_name in _LINEAR)
        ):
            ops.add(op.node)
            pending += op.node.all_input_nodes
        else:
            return None
    if len(sources) != 1 or any(stored.is_written(each) for each in ops):
        return None
    (counts,) = sources
    with unset_fake_temporarily(), torch.no_grad():
        return _fitted(node, counts, sorted(ops), stored)


def _fitted(node: Node, counts: Node, ops: list[Node], stored: Stored) -> Angles | None:
    @functools.cache
    def constant(each: Node) -> Any:
        if each.op != "call_function":
            return stored.tensor(each)
        return cast(Any, each.target)(*map_arg(each.args, constant), **map_arg(each.kwargs, constant))

    def run(values: Tensor) -> Tensor:
        known = {counts: values.reshape(shape_of(counts))}
        for each in ops:
            args, kwargs = map_arg((each.args, each.kwargs), lambda n: known[n] if n in known else constant(n))
            known[each] = cast(Any, each.target)(*args, **kwargs)
        return known[node].double()

    numbers = torch.arange(math.prod(shape_of(counts)))
    phases = run(numbers * 0)
    rates = (run(numbers * 0 + ORDINARY) - phases) / ORDINARY
    varies = [bool((rates.diff(dim=dim) != 0).any() | (phases.diff(dim=dim) != 0).any()) for dim in range(rates.dim())]
    order = sorted(range(rates.dim()), key=varies.__getitem__)
    width = math.prod(size for size, is_column in zip(rates.shape, varies) if is_column)
    if not (0 < width <= _MOST_RATES and rates.numel() and rates.isfinite().all() and rates.any()):
        return None

    def rows(values: Tensor) -> Tensor:
        return values.permute(order).reshape(-1, width)

    rates, phases = rows(rates)[0], rows(phases)[0]
    column = rates.abs().argmax()
    picks = ((rows(run(numbers * _BASE)) - phases)[:, column] / rates[column] / _BASE).round().long()
    trial = torch.randint(-_BASE, _BASE, numbers.shape, generator=torch.Generator().manual_seed(0))
    if not ((picks >= 0) & (picks < len(numbers))).all():
        return None
    is_linear = torch.allclose(rows(run(trial)), trial[picks, None] * rates + phases, rtol=1e-5, atol=1e-4)
    return Angles(node, counts, ops, picks, rates, phases, order) if is_linear else None


def _look_up(angles: Angles, bounds: Range) -> None:
    build, dtype = Builder(angles.node), dtype_of(angles.node)
    counts = build.reshape(build.cast(angles.counts, torch.int32), [math.prod(shape_of(angles.counts))])
    if not torch.equal(angles.picks, torch.arange(shape_of(counts)[0])):
        counts = build(aten.index_select.default, counts, 0, build.constant(angles.picks.int(), "picks"))

    def looked_up(values: Tensor, phases: Any, digit: Node) -> Node:
        table = (values.double()[:, None] * angles.rates + phases + math.pi) % math.tau - math.pi
        lookup = build(aten.index_select.default, build.constant(table.to(dtype), "angles"), 0, digit)
        set_note(lookup, _TABLE, True)
        return lookup

    # An input may also be negative, as a relative position or the mark of padding is.
    reach = _BASE * math.ceil(min(bounds.peak + 1, 2 * ORDINARY) / _BASE)
    lowest = -reach if bounds.low < 0 or bounds.high >= ORDINARY else 0
    counts = build(aten.add.Tensor, counts, -lowest) if lowest else counts
    if reach - lowest <= 4 * _BASE:
        result = looked_up(torch.arange(lowest, int(bounds.high) + 1), angles.phases, counts)
    else:
        high = build(aten.bitwise_right_shift.Tensor, counts, _BASE.bit_length() - 1)
        low = build(aten.sub.Tensor, counts, build(aten.mul.Tensor, high, _BASE))
        shares = (
            looked_up(torch.arange(lowest, reach, _BASE), 0, high),
            looked_up(torch.arange(_BASE), angles.phases, low),
        )
        result = build(aten.add.Tensor, *shares)
    result = build.reshape(result, [shape_of(angles.node)[dim] for dim in angles.order])
    if angles.order != sorted(angles.order):
        result = build(aten.permute.default, result, [angles.order.index(dim) for dim in sorted(angles.order)])
        result = build(aten.clone.default, result, memory_format=torch.contiguous_format)
    others = [user for user in angles.node.users if not _leads_only_to_waves(user)]
    angles.node.replace_all_uses_with(result, lambda user: user not in others)
    for op in reversed(angles.ops):
        for check in [user for user in op.users if is_op(user, aten._assert_tensor_metadata)]:
            check.graph.erase_node(check)
        erase_unused(op.graph, [op])


def _leads_only_to_waves(node: Node) -> bool:
    if is_op(node, aten.sin, aten.cos, aten._assert_tensor_metadata):
        return True
    return is_op(node, _MOVES) and all(map(_leads_only_to_waves, node.users))
