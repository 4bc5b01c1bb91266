"""What a backend's compiler expects one run of a delegate to cost."""

from __future__ import annotations

import dataclasses

from executorch.exir.lowered_backend_module import LoweredBackendModule


class OverBudget(RuntimeError):
    """A program needs more memory than its target has. No op is at fault, and the CPU is no way out."""


@dataclasses.dataclass(frozen=True)
class Culprit:
    """Equal calls that cost far more than their arithmetic and bytes explain."""

    node_names: tuple[str, ...]
    cycles: int  # of them all, each compiled alone


@dataclasses.dataclass(frozen=True)
class Estimate:
    cycles: int
    ddr_bytes: int
    soc: str  # It differs from `lowered_for` where the compiler gives no estimate for that one.
    lowered_for: str
    culprits: tuple[Culprit, ...] = ()
    spilled_bytes: int = 0  # Of `ddr_bytes`, what is written and read back because it does not fit on the chip.
    floor_cycles: int = 0  # What the rest of the traffic alone would take.
    spillers: tuple[str, ...] = ()  # The nodes that most likely cause the spills.
    scratch_bytes: int | None = None  # The memory that the app must give it, where the app must.


def kept_estimate(delegate: LoweredBackendModule) -> Estimate | None:
    """The one that the backend returned with its `PreprocessResult`."""
    kept = (delegate.meta or {}).get("_delegate_info_meta")
    return kept if isinstance(kept, Estimate) else None
