"""What every step of one `etnpu.lower` reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.export import ExportedProgram

from etnpu._inputs import Sample
from etnpu._lower.settings import Settings
from etnpu._lower.skips import Skips
from etnpu._progress import Announce
from etnpu._verify.eager import Model
from etnpu.exir.backend.backend import Chip

Programs = Mapping[str, ExportedProgram]  # by method


@dataclass(frozen=True)
class Method:
    """No step may change any of these: they are the caller's, or share its weights."""

    program: ExportedProgram
    reference: Model  # What the result is compared with.
    example: Sample | None
    calibration: Sequence[Sample]
    evaluation: Sequence[Sample]

    @property
    def samples(self) -> Sequence[Sample]:
        """The best that there are to judge a result by."""
        return self.evaluation or self.calibration or ([self.example] if self.example else [])


@dataclass(frozen=True)
class Job:
    settings: Settings
    chip: Chip
    skips: Skips
    methods: Mapping[str, Method]  # In the order in which they are called.
    announce: Announce

    @property
    def shares_weights(self) -> bool:
        return self.settings.share_weights and self.chip.shares_weights and len(self.methods) > 1

    @property
    def target(self) -> str:
        """For the summary."""
        return f"{self.chip.name} ({self.chip.memory})" if self.chip.memory else self.chip.name
