"""The object that `etnpu.verify` returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from etnpu._report.records import Op
from etnpu._report.wording import printable, short_source

Culprit = Literal["quantization", "rewrite", "backend", "range"]


@dataclass(frozen=True, repr=False)
class Verification:
    """True if the lowered program gave eager's answer. The fields from `output` on are set only on a mismatch."""

    error: float
    tolerance: float
    runner: str
    calls: int = 1
    sqnr: float | None = None
    top1: float | None = None
    output: int | None = None
    call: int | None = None
    method: str | None = None
    quantization_error: float | None = None
    rewrite_error: float | None = None
    backend_error: float | None = None
    cause: Culprit | None = None
    op: Op | None = None
    explanation: str = ""
    is_of_twin: bool = False  # What ran was compiled from the same graphs, without shared weights.
    output_name: str | None = None
    sample: str = ""  # Such as `evaluation sample 30`.
    place: str = ""  # The worst value, as a sentence.
    random_outputs: tuple[int, ...] = ()  # They depend on random ops, and could not be compared.
    milliseconds: Mapping[str, float] = field(default_factory=dict)  # On a device, the median call of each method.

    def __bool__(self) -> bool:
        return self.error <= self.tolerance and self.error < math.inf

    def __repr__(self) -> str:
        measured = f"error {percent(self.error)}"
        measured += f", tolerance {percent(self.tolerance)}" if self.tolerance < math.inf else ""
        measured += "" if self.sqnr is None or not self.error else f", SQNR {self.sqnr:.1f} dB"
        measured += "" if self.top1 is None else f", top-1 agreement {percent(self.top1)}"
        if self:
            calls = f" in {self.calls} calls" if self.calls > 1 else ""
            twin = f"\nWhat ran is a twin with `share_weights=False`, since {self.runner} cannot load shared weights."
            random = "".join(
                f"\nOutput {at} depends on a random op, and was not compared." for at in self.random_outputs
            )
            random += "".join(f"\nA call of {name} took {ms:,.2f} ms there." for name, ms in self.milliseconds.items())
            verdict = "Matches eager PyTorch" if self.tolerance < math.inf else "Meets the metric"
            return f"{verdict} on {self.runner}{calls}: {measured}.{twin * self.is_of_twin}{random}"
        if self.output is None:
            lines = [f"The program gave no result on {self.runner}."]
        else:
            method = "" if self.method in (None, "forward") else f" of {self.method}"
            call = f" in call {(self.call or 0) + 1} of {self.calls}" if self.calls > 1 else ""
            call = f" for {self.sample}" if self.sample else call
            name = "" if self.output_name in (None, str(self.output)) else f" ({self.output_name})"
            lines = [
                f"Output {self.output}{name}{method} differs from eager PyTorch on {self.runner}{call}: {measured}."
            ]
            lines += [f"  {self.place}"] * bool(self.place)
        shares = {"Quantization": self.quantization_error, "Rewrite": self.rewrite_error, "Backend": self.backend_error}
        lines += [f"  {name + ' error:':20}{percent(share)}" for name, share in shares.items() if share is not None]
        if self.op:
            module = f" in module {self.op.module}" if self.op.module else ""
            lines.append(f"First op that diverges: {self.op.node_id} ({self.op.op}){module}")
            lines += [f"  {short_source(self.op.source)}"] if self.op.source else []
        return printable("\n".join([*lines, self.explanation]))


def percent(share: float) -> str:
    if math.isinf(share):
        return "infinite (NaN, infinity or a wrong shape)"
    return f"{share * 100:,.0f}%" if share >= 1 else f"{share * 100:.3g}%" if share >= 1e-4 or not share else "<0.01%"
