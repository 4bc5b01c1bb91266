"""The programs that are compiled, with all that was decided on the way to them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from etnpu._lower.accuracy import Verdict
from etnpu._lower.compilation import Compiled
from etnpu._lower.job import Programs
from etnpu._quantize.plan import Plan
from etnpu._report.records import Quantization
from etnpu._verify.eager import Model


@dataclass(frozen=True)
class Prepared:
    programs: Programs
    precision: str  # for the summary, such as `fp16` or `8a8w`
    quantized: Mapping[str, Model] | None = None  # The Q/DQ models, which tell quantization error from other faults.
    plan: Plan | None = None
    analyses: tuple[Quantization, ...] = ()
    notes: tuple[str, ...] = ()  # What was done about fp16's range.
    compiled: Compiled | None = None  # if a search had to compile them
    verdict: Verdict | None = None  # What the search then measured.
