"""A model that is calibrated by a plan, with what its simulation shows."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from etnpu._compat.private.pt2e import without_training_folds
from etnpu._quantize.analysis import analyse
from etnpu._quantize.caches import cache_names, harmful_caches
from etnpu._quantize.calibrating import observer_states
from etnpu._quantize.defaults import default_plan, without_harmful_tables
from etnpu._quantize.graph import Observed
from etnpu._quantize.plan import Plan
from etnpu._quantize.workbench import STAGE, Workbench
from etnpu._report.records import Quantization, QuantizedOp
from etnpu._runner import Inputs
from etnpu.backends.transforms.precision.formats import Format
from etnpu.exir.backend.remembered import remembered
from etnpu.exir.graph.provenance import source_line

Benches = Mapping[str, tuple[Workbench, Sequence[Inputs]]]  # By method, with the samples that calibration leaves out.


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
    realized, samples = bench.realize(plan), unseen or bench.samples
    bench.announce(STAGE, "measuring the noise of each tensor")
    module = realized.observed.module
    fields = remembered(
        "noise",
        (
            module,
            observer_states(module),
            list(map(source_line, module.graph.nodes)),
            realized.replaced,
            samples,
            bench.judged,
            bool(unseen),
        ),
        lambda: dataclasses.asdict(analyse(realized, samples, bench.judged, are_unseen=bool(unseen))),
    )
    ops = tuple(QuantizedOp(**each) for each in fields["ops"])
    return Calibrated(realized.plan, realized.observed, Quantization(**{**fields, "ops": ops}))


def by_defaults(benches: Benches, start: Plan, cache_bits: int | None) -> dict[str, Calibrated]:
    """`start` has the scheme that the user named. Tables and caches get 8 bits, unless that shows in the noise."""
    bases = [bench.base for bench, _ in benches.values() if bench.chip.encodes_caches]
    start = dataclasses.replace(start, caches=dict.fromkeys(cache_names(bases), cache_bits or 8))
    found = {name: by_plan(bench, default_plan(bench, start), unseen) for name, (bench, unseen) in benches.items()}
    may_widen = cache_bits is None and Format(start.scheme).activation_bits == 16
    harmful = (harmful_caches(each.observed.annotated, each.analysis) for each in found.values() if may_widen)
    wide = dict.fromkeys(itertools.chain(*harmful), 16)
    for name, (bench, unseen) in benches.items():
        safer = without_harmful_tables(plan := found[name].plan, found[name].analysis)
        safer = dataclasses.replace(safer, caches={cache: wide.get(cache, bits) for cache, bits in plan.caches.items()})
        if safer != plan:
            del found[name]
            found[name] = by_plan(bench, safer, unseen)
    return {name: found[name] for name in benches}
