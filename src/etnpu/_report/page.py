"""The report as one HTML page that needs no script and no other file."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from etnpu._report import sqnr_plot, wording
from etnpu._report.causes import by_cause
from etnpu._report.records import Boundary, CpuOp, Delegate, Quantization

_ROW_WIDTH = 1040
_GAP = 16
_CHARACTER_WIDTH = 7.3  # of the picture's 12-pixel monospace font
_LONGEST_LABEL = 18


@dataclass(frozen=True)
class _Block:
    """A delegate, or the CPU ops between two delegates, placed in a row of the picture."""

    x: int
    width: int
    on_npu: bool
    label: str
    tooltip: str
    first: Delegate | CpuOp


def render_page(
    delegates: Sequence[Delegate],
    cpu_ops: Sequence[CpuOp],
    quantization: Sequence[Quantization],
    boundaries: Sequence[Boundary],
    for_the_app: Sequence[str],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    steps: list[Delegate | CpuOp] = sorted([*delegates, *cpu_ops], key=lambda item: (item.method, item.step))
    pictures = {method: _rows(list(items)) for method, items in itertools.groupby(steps, lambda item: item.method)}
    anchors = {(item.method, item.step): f"s{index}" for index, item in enumerate(steps)}
    page = environment.get_template("page.html.jinja").render(
        delegates=delegates,
        cpu_ops=cpu_ops,
        boundaries=boundaries,
        for_the_app=for_the_app,
        groups=by_cause(cpu_ops),
        pictures=pictures,
        quantization=quantization,
        sqnr_plot=sqnr_plot,
        anchor=lambda item: anchors[item.method, item.step],
        row_width=_ROW_WIDTH,
        gap=_GAP,
        wording=wording,
    )
    return wording.printable(page)


def _rows(steps: list[Delegate | CpuOp]) -> list[list[_Block]]:
    """Lays blocks out as words in a paragraph, so that any number of them keeps a readable size."""
    rows: list[list[_Block]] = [[]]
    x = 0
    for _, grouped in itertools.groupby(steps, lambda item: item.step if isinstance(item, Delegate) else None):
        run = list(grouped)
        first = run[0]
        ops = first.ops if isinstance(first, Delegate) else [op for op in run if isinstance(op, CpuOp)]
        label = wording.short_op(ops[0].op) if len(ops) == 1 else wording.count(len(ops), "op")
        label = label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"
        tooltip = wording.kinds(ops, 10)
        if isinstance(first, Delegate):
            sizes = f"{wording.size(first.input_bytes)} in, {wording.size(first.output_bytes)} out"
            tooltip = f"{first.name}: {sizes}\n{tooltip}"
        width = round(min(max(_CHARACTER_WIDTH * len(label) + 12, 20 * math.sqrt(len(ops))), _ROW_WIDTH))
        if x + width > _ROW_WIDTH:
            rows.append([])
            x = 0
        rows[-1].append(_Block(x, width, isinstance(first, Delegate), label, tooltip, first))
        x += width + _GAP
    return rows
