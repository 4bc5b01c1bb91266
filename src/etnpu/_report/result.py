"""The object that `etnpu.report` returns."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path

from etnpu._files import replacing
from etnpu._report import wording
from etnpu._report.causes import by_cause
from etnpu._report.page import render_page
from etnpu._report.records import (
    FORMAT,
    VERSION,
    Boundary,
    CpuOp,
    Delegate,
    Linked,
    Measured,
    MethodSignature,
    Quantization,
)
from etnpu._report.text import render_text
from etnpu.exir.graph.reasons import Cause


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Every delegate and CPU op of a lowered program, in the order in which they run. Prints as a table."""

    delegates: tuple[Delegate, ...]
    cpu_ops: tuple[CpuOp, ...]
    quantization: tuple[Quantization, ...] = ()  # For each method that `etnpu.lower` has quantized.
    boundaries: tuple[Boundary, ...] = ()
    methods: tuple[MethodSignature, ...] = ()
    linked: Linked | None = None  # Known once the program is serialized.
    measured: tuple[Measured, ...] = ()

    @property
    def compiled_bytes(self) -> int:
        """Of all delegates. A binary that several methods share counts once."""
        return sum(delegate.compiled_bytes for delegate in self.delegates if not delegate.shares_binary_with)

    @property
    def scratch_bytes(self) -> int | None:
        """The most that any Ethos-U delegate needs while it runs. They run in turn, and so share it."""
        return max((each.scratch_bytes for each in self.delegates if each.scratch_bytes is not None), default=None)

    @property
    def fully_delegated(self) -> bool:
        """Whether the CPU does nothing but convert the values that enter and leave delegates."""
        delegated = {delegate.method for delegate in self.delegates}
        return all(op.cause == Cause.BOUNDARY and op.method in delegated for op in self.cpu_ops)

    @property
    def estimated_cycles(self) -> int | None:
        """The sum over the delegates of all methods that have an estimate, or None if none has."""
        cycles = [delegate.estimated_cycles for delegate in self.delegates if delegate.estimated_cycles is not None]
        return sum(cycles) if cycles else None

    @property
    def for_the_app(self) -> list[str]:
        """Sentences on how to call the program, and on what its runtime needs."""
        lines = [*map(wording.signature, self.methods), wording.linked(self.linked), wording.repeats(self.delegates)]
        if self.scratch_bytes is not None:
            sram, flash = wording.size(self.scratch_bytes), wording.size(self.compiled_bytes)
            lines.append(
                f"The NPU needs {sram} of scratch in SRAM or DRAM, and {flash} of flash for its code and weights."
            )
        return list(filter(None, lines))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON or one self-contained HTML page, by the file's extension."""
        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            text = self._json()
        elif suffix in (".html", ".htm"):
            text = render_page(self.delegates, self.cpu_ops, self.quantization, self.boundaries, self.for_the_app)
        else:
            raise ValueError(f"A report is saved as .json or .html, and '{path}' is neither.")
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        return render_text(self.delegates, self.cpu_ops, self.quantization, self.boundaries, self.for_the_app)

    def _json(self) -> str:
        advice = {group.cause: group.advice for group in by_cause(self.cpu_ops)}
        document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self), "advice": advice}
        if not self.quantization:
            del document["quantization"]
        return json.dumps(document, indent=1) + "\n"
