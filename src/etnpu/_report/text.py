"""The report as tables of plain text."""

from __future__ import annotations

import io
import shutil
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from etnpu._report import wording
from etnpu._report.causes import CauseGroup, by_cause
from etnpu._report.records import Boundary, CpuOp, Delegate, Quantization

# A terminal shows this much. The saved forms hold everything.
_MOST_ROWS = 25
_MOST_NODES_IN_A_ROW = 4
_MOST_OP_KINDS = 12
_MOST_SENSITIVE = 5


def render_text(
    delegates: Sequence[Delegate],
    cpu_ops: Sequence[CpuOp],
    quantization: Sequence[Quantization],
    boundaries: Sequence[Boundary],
    for_the_app: Sequence[str],
) -> str:
    file = io.StringIO()
    width = max(shutil.get_terminal_size((120, 0)).columns, 100)
    console = Console(
        file=file, width=width, markup=False, emoji=False, highlight=False, color_system=None, force_jupyter=False
    )
    methods = list(dict.fromkeys(item.method for items in (delegates, cpu_ops) for item in items)) or ["forward"]
    for method in methods:
        own_delegates = [delegate for delegate in delegates if delegate.method == method]
        own_ops = [op for op in cpu_ops if op.method == method]
        console.print(wording.printable(f"{method}: {wording.headline(own_delegates, own_ops)}\n"))
        if lines := [wording.boundary(each) for each in boundaries if each.method == method]:
            console.print(wording.printable(wording.first(lines, _MOST_ROWS, "\n") + "\n"))
        if own_delegates:
            _print_delegates(console, own_delegates)
            _print_estimates(console, [delegate for delegate in own_delegates if wording.estimate(delegate)])
        if widths := wording.widths(op for delegate in own_delegates for op in delegate.ops):
            console.print(f"Bits of activations and weights: {widths}\n")
        for each in quantization:
            if each.method == method:
                _print_quantization(console, each)
        for group in by_cause(own_ops):
            _print_group(console, group)
    console.print(wording.printable("\n".join([*for_the_app, wording.qnn_version(delegates)])))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines()).rstrip()


def _print_delegates(console: Console, delegates: Sequence[Delegate]) -> None:
    numbers = (Column(title, justify="right", no_wrap=True) for title in ("In", "Out", "Ops"))
    table = _table(Column("Delegate", no_wrap=True), Column("Backend", no_wrap=True), *numbers, Column("Kinds"))
    for delegate in delegates[:_MOST_ROWS]:
        sizes = map(wording.size, (delegate.input_bytes, delegate.output_bytes))
        kinds = wording.kinds(delegate.ops, _MOST_OP_KINDS)
        cells = delegate.name, delegate.backend, *sizes, f"{len(delegate.ops):,}", kinds
        table.add_row(*map(wording.printable, cells))
    console.print(table)
    _print_rest(console, len(delegates[_MOST_ROWS:]), "delegate")


def _print_estimates(console: Console, delegates: Sequence[Delegate]) -> None:
    for delegate in delegates[:_MOST_ROWS]:
        lines = [
            f"{delegate.name}: {wording.estimate(delegate)}.",
            *[f"  {wording.COSTLY}"] * bool(delegate.costly_ops),
        ]
        lines += [
            f"  - {wording.blame(op)}\n    {wording.short_source(op.source)}".rstrip() for op in delegate.costly_ops
        ]
        console.print(wording.printable("\n".join([*lines, *filter(None, [wording.spills(delegate)])])))
    if delegates:
        console.print(f"{wording.NOT_MEASURED}\n")


def _print_quantization(console: Console, quantization: Quantization) -> None:
    lines = [
        f"  - {wording.noise_source(op)}\n    {wording.short_source(op.source)}".rstrip()
        for op in wording.most_sensitive(quantization, _MOST_SENSITIVE)
    ]
    head = f"{wording.accuracy(quantization)}.{' Of the noise:' * bool(lines)}"
    console.print(wording.printable("\n".join([head, *lines, ""])))


def _print_group(console: Console, group: CauseGroup) -> None:
    console.print(f"{group.title}: {wording.count(group.count, 'op')} on the CPU\n{group.advice}")
    table = _table(Column("Node id, module", overflow="fold"), Column("Op, reason, source", overflow="fold"))
    for site in group.sites[:_MOST_ROWS]:
        op = site[0]
        lineage = wording.lineage(op)
        about = f"{op.op} ({lineage})" if lineage else op.op, op.detail, wording.short_source(op.source)
        places = [f"{each.node_id}\n  in {each.module}" if each.module else each.node_id for each in site]
        cells = wording.first(places, _MOST_NODES_IN_A_ROW, "\n"), "\n".join(filter(None, about))
        table.add_row(*map(wording.printable, cells))
    console.print(table)
    _print_rest(console, sum(map(len, group.sites[_MOST_ROWS:])), "op")


def _table(*columns: Column) -> Table:
    return Table(*columns, box=box.ASCII2, show_lines=True)


def _print_rest(console: Console, hidden: int, noun: str) -> None:
    if hidden:
        console.print(f"and {wording.count(hidden, f'more {noun}')}: save the report as .html or .json to see all.")
    console.print()
