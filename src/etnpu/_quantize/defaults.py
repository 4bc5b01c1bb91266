"""The plan for a scheme that the user names."""

from __future__ import annotations

import dataclasses

from torch.fx import Node

from etnpu._quantize.massive import massive_sums
from etnpu._quantize.plan import Plan
from etnpu._quantize.rounding import is_dense
from etnpu._quantize.selection import module_path
from etnpu._quantize.statistics import layers
from etnpu._quantize.tables import large_tables
from etnpu._quantize.workbench import WIDE, Workbench, has_whole_blocks
from etnpu._report.records import Quantization
from etnpu.backends.transforms.precision.formats import FLOAT, Format
from etnpu.backends.transforms.precision.scaling import Scaler
from etnpu.exir.graph.op import Op

_NARROW = Format("8a8w")
_UNNOTICED = 0.1  # of the noise, which is under half a decibel


def default_plan(bench: Workbench, start: Plan) -> Plan:
    """`start` has the scheme. Its tables are in 8 bits, which `without_harmful_tables` may take back."""
    scaler, asked = Scaler(bench.base), Format(start.scheme)
    formats: dict[Node, Format] = {}
    if asked.weight_bits == 4:
        # Only layers gain from 4 bits. The gains of norms would lose much and save nothing.
        start = dataclasses.replace(start, scheme=WIDE.scheme)
        body = _without_heads(layers(bench.base, scaler.stored))
        formats = {op.node: asked for op in body if not _would_lack_blocks(op, start.block_size)}
    tables = [op.node for op in large_tables(scaler) if asked.weight_bits != 16 and not bench.kept(op.node)]
    formats |= dict.fromkeys(tables, _NARROW)
    if asked.activation_bits == 16 and bench.chip.mixes_in_floats:
        formats |= dict.fromkeys(sorted(massive_sums(bench.base, bench.samples)), Format(FLOAT))
    for node in bench.base.graph.nodes:
        kept = bench.kept(node) if node.op == "call_function" else None
        if kept and not (kept == WIDE and asked.weight_bits == 16):
            formats[node] = kept
    attributes = {node.target for node in bench.base.graph.find_nodes(op="get_attr") if node.users}
    return dataclasses.replace(
        start,
        ops={node.name: chosen.scheme for node, chosen in formats.items()},
        modules={node.name: module_path(node) for node in formats},
        scaled_tables=tuple(node.name for node in tables),
        caches={name: bits for name, bits in start.caches.items() if name in attributes},
    )


def without_harmful_tables(plan: Plan, analysis: Quantization) -> Plan:
    """Gives 16 bits to each table that adds noticeably to the noise."""
    noisy = (op.name for op in analysis.ops if op.weight_noise + op.noise > _UNNOTICED)
    harmful = set(noisy).intersection(plan.scaled_tables) if plan.scheme != _NARROW.scheme else set()
    return dataclasses.replace(
        plan,
        ops={name: scheme for name, scheme in plan.ops.items() if name not in harmful},
        scaled_tables=tuple(name for name in plan.scaled_tables if name not in harmful),
    )


def _would_lack_blocks(layer: Op, size: int) -> bool:
    return size > 0 and is_dense(layer) and not has_whole_blocks(layer, size)


def _without_heads(all_layers: list[Op]) -> list[Op]:
    """A head is a layer that reads others and that none reads. Nothing after it evens its errors out."""
    nodes = {op.node for op in all_layers}
    before: set[Node] = set()
    after: set[Node] = set()
    for node in all_layers[0].node.graph.nodes if all_layers else ():
        if any(source in nodes or source in after for source in node.all_input_nodes):
            after.add(node)
    for node in reversed(all_layers[0].node.graph.nodes) if all_layers else ():
        if any(user in nodes or user in before for user in node.users):
            before.add(node)
    return [op for op in all_layers if op.node in before or op.node not in after]
