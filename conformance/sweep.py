"""Runs cases one by one, each in a fork of this process, so that a crash in a vendor's compiler is one result."""

from __future__ import annotations

import atexit
import faulthandler
import functools
import gc
import logging
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

import etnpu
from conformance.judge import LEFT_OUT, Case, LeftOut, judge
from conformance.modes import Mode
from conformance.program import Program, case_from
from conformance.shrinker import shrink
from conformance.targets import Target
from upstream_suites.forking import run_in_fork
from upstream_suites.journal import Result
from upstream_suites.suites import remember_registry_scans

_WARM_UP = """
def f(m, x):
    y = F.conv2d(x, m.w).relu().transpose(1, 2)
    y[0] = 1
    return y.softmax(-1).mean(0) + torch.where(x > 0, x, 2 * x).prod(0)

model = Net(f, w=Parameter(floats((2, 2, 1, 1), seed=0)))
calls = [(floats((1, 2, 2, 2), seed=0),)]
"""


@dataclass(frozen=True)
class Runner:
    target: Target
    timeout: float

    def warm_up(self, modes: Iterable[Mode]) -> None:
        """Pays once for what a lowering imports and builds on first use."""
        torch.set_num_threads(1)  # A thread pool does not survive a fork.
        torch.set_grad_enabled(False)
        torch.backends.mkldnn.set_flags(False)  # It would compile a kernel for each tiny convolution.
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        etnpu.install()
        for mode in {mode.is_quantized: mode for mode in modes}.values():
            case = case_from(_WARM_UP)
            self.target.lower(case.model, case.calls, mode).to_executorch()
        remember_registry_scans()
        gc.collect()
        gc.freeze()  # A fork's collections would otherwise walk, and so copy, everything that was imported.
        atexit.register(gc.unfreeze)  # Extension modules report what is frozen as leaked.

    def run(self, name: str, draw: Callable[[], Case], mode: Mode, log: Path) -> Result:
        def work() -> Result:
            faulthandler.enable(sys.__stderr__)  # The log then says what was running when native code crashed.
            try:
                outcome, detail = judge(draw(), self.target, mode)
            except LeftOut as reason:
                outcome, detail = LEFT_OUT, str(reason)
            return Result(name, outcome, {"": detail})

        return run_in_fork(name, work, log, self.timeout)

    def shrunk(self, program: Program, mode: Mode, failure: Result, log: Path) -> Program:
        """The shortest program found that fails in the same way."""

        def fails(candidate: Program) -> bool:
            result = self.run(failure.test, functools.partial(case_from, candidate.source()), mode, log)
            return _kind(result) == _kind(failure)

        return shrink(program, mode, fails)


def _kind(result: Result) -> tuple[str, str]:
    return result.outcome, "" if result.outcome == "wrong" else result.failures[""].partition(":")[0]
