"""Gives each row of an embedding table a scale of its own, in a second table, since NPUs have one scale a table."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Node

from etnpu._mapping import mapped
from etnpu._quantize.graph import rename
from etnpu.backends.transforms.precision.scaling import Scaler, drop_if_unused
from etnpu.backends.transforms.ranges.angles import is_angle_lookup
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op

aten = torch.ops.aten

SUFFIXES = SCALES, ROWS = "_scales", "_rows"
_FEWEST_VALUES = 2**16  # A smaller table saves less than the two ops cost.


def large_tables(scaler: Scaler) -> Iterator[Op]:
    """The ops that look rows up in one."""
    for op in map(scaler.op, list(scaler.module.graph.nodes)):
        if is_angle_lookup(op.node):
            continue
        if op.is_(aten.embedding.default) or (op.is_(aten.index_select.default) and op["dim"] == 0):
            table = op.source.constant
            if table is not None and table.is_floating_point() and table.dim() == 2 and table.numel() >= _FEWEST_VALUES:
                yield op


def scale_rows(lookup: Op) -> None:
    node, old, users = lookup.node, lookup.source, list(lookup.node.users)
    table = old.constant.detach()  # type: ignore[union-attr]
    sizes = table.abs().amax(1, keepdim=True)
    sizes = torch.where(sizes > 0, sizes, sizes.max().clamp(min=1e-30))
    build = Builder(node)
    scales: Node = rename(build(node.target, build.constant(sizes, "sizes"), *node.args[1:]), node.name + SCALES)
    node.update_arg(0, build.constant(mapped(table / sizes), "table"))
    rows = rename(build(aten.mul.Tensor, node, scales), node.name + ROWS)
    node.append(rows)
    for user in users:
        user.replace_input_with(node, rows)
    drop_if_unused(old.node)
