"""The object that `etnpu.lower` returns."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from executorch.exir import EdgeProgramManager, ExecutorchProgramManager

from etnpu._errors import InputError
from etnpu._files import replacing
from etnpu._lower.callers_state import StateKeeper
from etnpu._quantize.plan import Plan
from etnpu._report import wording
from etnpu._report.result import Report
from etnpu._report.summary import summarize
from etnpu._verify.diagnosis import Passed
from etnpu._verify.eager import Model
from etnpu._verify.execution import Run
from etnpu._verify.result import Verification
from etnpu.exir.state.buffers import state

_HOW_TO_SHARE_STATE = (
    "The methods share their state under executorch.runtime, and under a C++ Module with share_memory_arenas. "
    "Any other Module, such as Android's or the pybind one, can load only one of them, and fails with error 0x21. "
    'For those, lower with `state="caller"`.'
)


@dataclass(frozen=True, repr=False, eq=False)
class LoweredModel:
    """A model that is ready for its NPU. Prints as a summary."""

    target: str
    precision: str
    edge: EdgeProgramManager
    program: ExecutorchProgramManager
    report: Report
    verification: Verification | None  # None if it was not checked.
    mended: tuple[str, ...] = ()  # What was wrong in earlier rounds, and what was done about it.
    plan: Plan | None = None  # How it was quantized, if it has one method.
    quantized: Model | None = None  # Its Q/DQ model then, which PyTorch runs far faster than an emulator.
    _reached: str = ""
    _remarks: tuple[str, ...] = ()  # More lines for the summary.
    _samples: Sequence[Passed] = ()

    @property
    def buffer(self) -> bytes:
        """The contents of the .pte."""
        return self.program.buffer

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the .pte, or under the name *.bpte, with the checked samples. An existing file stays until then."""
        with replacing(path) as draft, draft.open("wb") as file:
            if Path(path).suffix.lower() == ".bpte":
                file.write(
                    importlib.import_module("etnpu._lower.bundle").bundled(self.program, self.report, self._samples)
                )
            else:
                self.program.write_to_file(file)

    def save_etrecord(self, path: str | os.PathLike[str]) -> None:
        """ExecuTorch's `Inspector` maps a device's profile to the model's source lines with it."""
        try:
            record = self.program.get_etrecord()
        except RuntimeError:
            raise InputError("There is no ETRecord. Lower with `etrecord=True`.") from None
        with replacing(path) as draft:
            record.save(draft)

    def with_samples(self, passed: Sequence[Passed]) -> LoweredModel:
        return replace(self, _samples=passed)

    def keeping_state(self, run: Run) -> StateKeeper:
        """After `state="caller"`: `keeper(method, *inputs)` calls `run(method, inputs)`, and passes the state on."""
        return StateKeeper(self.edge, run)

    def with_remarks(self, lines: Iterable[str]) -> LoweredModel:
        return replace(self, _remarks=(*self._remarks, *lines))

    def __repr__(self) -> str:
        summary = summarize(self.report, self.target, self.precision)
        held = [each.identity() for m in self.edge.methods for each in state(self.edge.exported_program(m))]
        if len(set(held)) < len(held):
            summary += f"\n{_HOW_TO_SHARE_STATE}"
        accuracy = [self._reached] if self._reached else [f"{wording.accuracy(q)}." for q in self.report.quantization]
        checked = [] if self.verification is None else [str(self.verification)]
        return "\n".join([summary, *accuracy, *checked, *self._remarks])
