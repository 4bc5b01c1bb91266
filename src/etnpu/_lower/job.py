"""What every step of one `etnpu.lower` reads."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from torch.export import ExportedProgram

from etnpu._errors import InputError
from etnpu._inputs import Sample
from etnpu._judge.demand import Demand
from etnpu._lower.settings import AUTO, Settings
from etnpu._lower.skips import Skips
from etnpu._progress import Announce
from etnpu._quantize.held_out import share_of
from etnpu._quantize.plan import Plan
from etnpu._verify.eager import Model
from etnpu.exir.backend.backend import Chip
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.state.buffers import identity_of

Programs = Mapping[str, ExportedProgram]  # by method
DEFAULT_MIN_SQNR = 25.0


@dataclass(frozen=True)
class Method:
    """No step may change any of these: they are the caller's, or share its weights."""

    program: ExportedProgram
    reference: Model  # What the result is compared with.
    example: Sample | None
    calibration: Sequence[Sample]
    evaluation: Sequence[Sample]
    judged: Collection[int] | None = None  # The outputs that count. None is all of them.
    turns: Sequence[int] = ()  # If its samples came in one list with other methods', their places there.
    checked: Sequence[Sample] = ()  # The calls to run the result on, where its samples cannot be run in a row.

    @property
    def samples(self) -> Sequence[Sample]:
        """The best that there are to judge a result by."""
        return self.checked or self.evaluation or self.calibration or ([self.example] if self.example else [])


@dataclass(frozen=True)
class Job:
    settings: Settings
    chip: Chip
    skips: Skips
    methods: Mapping[str, Method]  # In the order in which they are called.
    announce: Announce

    @functools.cached_property
    def plan(self) -> Plan | None:
        given = self.settings.plan
        return given if given is None or isinstance(given, Plan) else Plan.load(given)

    @property
    def held_out(self) -> int:
        """How many of the calibration samples are set aside to score on."""
        method = next(iter(self.methods.values()))
        if self.settings.scheme == AUTO and not method.evaluation:
            return share_of(len(method.calibration))
        return self.plan.held_out if self.plan else 0

    @functools.cached_property
    def demand(self) -> Demand:
        """What the options ask for, or else the plan."""
        given, plan = self.settings, self.plan
        asked = Demand(given.tolerance, given.min_sqnr, given.metric, given.min_metric)
        if given.scheme == AUTO and not asked.has_target:
            return dataclasses.replace(asked, min_sqnr=DEFAULT_MIN_SQNR)
        if plan is None or given.min_metric is not None or (asked != Demand() and not given.metric):
            return asked
        if (plan.min_metric is None) != (given.metric is None):
            has = "has no `min_metric`" if given.metric else "was made for a `metric`"
            raise InputError(f"The plan {has}. Give `metric` and `min_metric`, or `min_sqnr`, or `tolerance`.")
        stored = Demand(plan.tolerance, plan.min_sqnr, given.metric, plan.min_metric)
        return dataclasses.replace(stored, **{k: v for k, v in vars(asked).items() if v is not None})

    @functools.cached_property
    def shares_weights(self) -> bool:
        owners = collections.Counter(each for method in self.methods.values() for each in weights_of(method.program))
        return self.settings.share_weights and self.chip.shares_weights and max(owners.values(), default=0) > 1

    @property
    def target(self) -> str:
        """For the summary."""
        return f"{self.chip.name} ({self.chip.memory})" if self.chip.memory else self.chip.name


def weights_of(program: ExportedProgram) -> set[Hashable]:
    """Those that it reads, by their identity."""
    stored = stored_values(program.graph_module, program)
    read = (node for node in program.graph.find_nodes(op="placeholder") if node.users and stored.is_weight(node))
    return {identity_of(tensor) for tensor in map(stored.tensor, read) if tensor is not None and tensor.numel() > 1}
