"""The few lines that `etnpu.lower` gives about a report."""

from __future__ import annotations

import re

from etnpu._report import wording
from etnpu._report.causes import by_cause
from etnpu._report.records import Delegate
from etnpu._report.result import Report
from etnpu.exir.graph.reasons import Cause

_MOST_SHOWN = 5
_HEAVY = re.compile(r"\.(convolution|linear|addmm|b?mm|matmul)\.")


def summarize(report: Report, target: str, precision: str) -> str:
    lines = [f"{target}, {precision}: {wording.headline(report.delegates, report.cpu_ops)}"]
    for group in by_cause(report.cpu_ops):
        lines.append(f"  {group.title}: {wording.kinds((op for site in group.sites for op in site), _MOST_SHOWN)}")
    heavy = [op for op in report.cpu_ops if op.cause != Cause.BOUNDARY and _HEAVY.search(op.op)]
    if heavy and not target.lower().startswith(("ethos", "tosa")):
        lines.append(
            f'  The portable kernels are slow at {wording.kinds(heavy, _MOST_SHOWN)}. Try `cpu_backend="xnnpack"`.'
        )
    lines += [f"  {line}" for line in report.for_the_app]
    if version := wording.qnn_version(report.delegates):
        lines.append(f"  {version}")
    if report.boundaries:
        lines.append("  " + wording.first(list(map(wording.boundary, report.boundaries)), _MOST_SHOWN, "\n  "))
    if estimated := [delegate for delegate in report.delegates if wording.estimate(delegate)]:
        lines.append("  " + wording.first(list(map(_estimate, estimated)), _MOST_SHOWN, "\n  "))
        lines.append(f"  {wording.NOT_MEASURED}")
    return wording.printable("\n".join(lines))


def _estimate(delegate: Delegate) -> str:
    blamed = [f"- {wording.blame(op)} {wording.short_source(op.source)}".rstrip() for op in delegate.costly_ops]
    headline = f"{delegate.name} of {delegate.method}: {wording.estimate(delegate)}."
    return "\n    ".join(
        [headline, *filter(None, [wording.spills(delegate)]), *[wording.COSTLY] * bool(blamed), *blamed]
    )


def nothing_delegated(report: Report, target: str) -> str:
    reasons = (op.detail for op in report.cpu_ops if op.cause not in (Cause.BOUNDARY, Cause.NO_RUNTIME_INPUT))
    first = next(filter(None, reasons), None)
    why = f" The first reason: {first.rstrip('.')}." if first else ""
    return wording.printable(f"Nothing was delegated, so {target} would run the whole model on its CPU.{why}")


def not_fully_delegated(report: Report) -> str:
    ops = [op for op in report.cpu_ops if op.cause != Cause.BOUNDARY] or list(report.cpu_ops)
    lines = []
    for op in ops:
        where = f"\n    {wording.short_source(op.source)}" if op.source else ""
        lines.append(f"{op.node_id} ({op.op}): {op.detail or op.cause}{where}")
    listed = wording.first(lines, _MOST_SHOWN, "\n  ")
    return wording.printable(f"`require_full_delegation`: {wording.count(len(ops), 'op')} on the CPU.\n  {listed}")
