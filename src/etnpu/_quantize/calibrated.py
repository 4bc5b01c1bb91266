"""A model that is calibrated by a plan, with what its simulation shows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from etnpu._compat.private.pt2e import without_training_folds
from etnpu._quantize.analysis import analyse
from etnpu._quantize.defaults import default_plan, without_harmful_tables
from etnpu._quantize.graph import Observed
from etnpu._quantize.plan import Plan
from etnpu._quantize.workbench import STAGE, Workbench
from etnpu._report.records import Quantization
from etnpu._runner import Inputs


@dataclasses.dataclass(frozen=True)
class Calibrated:
    plan: Plan
    observed: Observed
    analysis: Quantization

    def convert(self) -> GraphModule:
        """The Q/DQ model. It uses `observed` up."""
        with without_training_folds():
            return convert_pt2e(self.observed.module)


def by_plan(bench: Workbench, plan: Plan, unseen: Sequence[Inputs]) -> Calibrated:
    """Without `unseen` samples, the analysis is of those that it was calibrated on."""
    realized = bench.realize(plan)
    bench.announce(STAGE, "measuring the noise of each tensor")
    return Calibrated(
        plan, realized.observed, analyse(realized, unseen or bench.samples, bench.judged, are_unseen=bool(unseen))
    )


def by_defaults(bench: Workbench, start: Plan, unseen: Sequence[Inputs]) -> Calibrated:
    """`start` has the scheme that the user named."""
    first = by_plan(bench, default_plan(bench, start), unseen)
    safer = without_harmful_tables(first.plan, first.analysis)
    if safer == first.plan:
        return first
    del first
    return by_plan(bench, safer, unseen)
