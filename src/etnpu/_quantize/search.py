"""Looks for the plans that meet a goal at the least cost."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch.fx import Node

from etnpu._judge.goal import Goal
from etnpu._judge.scores import noise_weights
from etnpu._quantize import side_branch, smoothing
from etnpu._quantize.plan import Plan
from etnpu._quantize.study import LADDER, Study
from etnpu._quantize.tables import large_tables
from etnpu._quantize.workbench import Workbench
from etnpu.backends.transforms.precision.scaling import Scaler
from etnpu.exir.graph.op import Op

# The factors by which a rewrite must lower the noise at its place, to be tried.
_FREE_GAIN, _PAID_GAIN = 1.1, 2.0
_WEIGHTS_SHARE = 0.25  # of the noise, from which compensated rounding is worth its time
_WORTH_A_STUDY = 0.02  # of the cycles
_TOO_CLOSE_TO_TELL = 1.05  # for the cost model. The compiler's estimate then decides.
_SAFER_STEPS = (4, 10)


@dataclasses.dataclass(frozen=True)
class Found:
    study: Study
    step: int
    is_enough: bool

    @property
    def cycles(self) -> float:
        return self.study.cycles(self.step)

    @property
    def plan(self) -> Plan:
        return self.study.plan_at(self.step)

    def safer(self) -> list[Found]:
        """Ever wider mixes, for when the NPU does worse than the simulation."""
        steps = (*(min(self.step + more, self.study.last) for more in _SAFER_STEPS), self.study.last)
        distinct = {tuple(self.study.mix(step).values()): step for step in (self.step, *steps)}
        return [Found(self.study, step, True) for step in list(distinct.values())[1:]]


class Search:
    def __init__(self, bench: Workbench, goal: Goal, start: Plan) -> None:
        self.bench, self.goal = bench, goal
        self._weights = noise_weights(goal.reference, goal.scales)
        tables = tuple(op.node.name for op in large_tables(Scaler(bench.base)))
        self._start = dataclasses.replace(start, scaled_tables=tables)
        self._gains: dict[tuple[str, str], float] = {}  # of the rewrites that cost cycles

    def finalists(self) -> list[Found]:
        """The cheapest by the cost model first. If none is enough, the one result is the most accurate mix.

        The plain scheme that is enough is always among them, since the cost model can flatter a mix.
        """
        top = 1 if LADDER[1].scheme in self.bench.chip.schemes else 0
        first = self._try(self._rewrites(lambda *_: True), top)
        found = [first]
        if first.is_enough and (second := self._refined(first)):
            found.append(self._try(second, top))
        uniform = self._uniform(first.study if first.study.plan == self._start else None, top)
        if not first.is_enough and not uniform:
            careful = dataclasses.replace(self._rewrites(lambda *_: False), compensated_rounding=True)
            widest = self._try(careful, len(LADDER) - 1 if self.bench.chip.float_type else top)
            found.append(widest)
            uniform = widest.safer()[-1:]  # All ops in the widest format, unless that is the mix.
        enough = sorted((each for each in dict.fromkeys(uniform + found) if each.is_enough), key=lambda x: x.cycles)
        close = (each for each in enough if each.cycles <= enough[0].cycles * _TOO_CLOSE_TO_TELL)
        return list(dict.fromkeys([*close, *uniform])) or found[-1:]

    def _uniform(self, study: Study | None, top: int) -> list[Found]:
        """The narrowest format that is enough for all ops with no rewrite, if there is one."""
        study = study or Study(self.bench, self._start, top, self._weights)
        step = study.first_step(self.goal.is_met_with_margin, self.goal.most_noise, among=(0, study.last))
        return [] if step is None else [Found(study, step, True)]

    def _try(self, plan: Plan, top: int) -> Found:
        study = Study(self.bench, plan, top, self._weights)
        step = study.first_step(self.goal.is_met_with_margin, self.goal.most_noise)
        return Found(study, study.last if step is None else step, step is not None)

    def _rewrites(self, pays: Callable[[str, str], bool]) -> Plan:
        """The free rewrites that help, and those of the others that `pays` takes, by their kind and name."""
        bench, branches, strengths = self.bench, {}, {}
        for block in side_branch.side_branch_sites(Scaler(bench.base), bench.channels(self._start)):
            width, gain = block.best()
            if gain >= _PAID_GAIN and pays("side", block.name):
                branches[block.name], self._gains["side", block.name] = width, gain
        plan = dataclasses.replace(self._start, side_branches=branches)
        scaler = Scaler(bench.rewritten(plan))
        for site in smoothing.smoothing_sites(scaler, bench.channels(plan)):
            strength, gain = site.best()
            if gain >= _FREE_GAIN and site.is_free(scaler, strength):
                strengths[site.name] = strength
            elif gain >= _PAID_GAIN and pays("smoothing", site.name):
                strengths[site.name], self._gains["smoothing", site.name] = strength, gain
        return dataclasses.replace(plan, smoothing=strengths)

    def _refined(self, found: Found) -> Plan | None:
        """Without the rewrites that do not pay in this mix, and with better rounding if weights are what limits it."""
        study, mix = found.study, found.study.mix(found.step)
        of_tensors, of_weights = study.sensitivity.shares(mix)
        nodes = {node.name: node for node in mix}
        wasted = {}
        for (kind, name), gain in self._gains.items():
            added, helped = self._effects(nodes, kind, name)
            cost = sum(self.bench.chip.costs.of_op(Op(node), LADDER[mix[node]]) for node in added)
            saved = sum(of_tensors.get(node, 0) for node in helped) * (gain - 1)
            if not saved * study.price(found.step) > cost:
                wasted[kind, name] = cost
        rounds = found.step > 0 and sum(of_weights.values()) > _WEIGHTS_SHARE * study.assignment.noise(mix)
        if not rounds and sum(wasted.values()) < _WORTH_A_STUDY * found.cycles:
            return None
        kept = self._gains.keys() - wasted.keys()
        return dataclasses.replace(self._rewrites(lambda *key: key in kept), compensated_rounding=rounds)

    def _effects(self, nodes: dict[str, Node], kind: str, name: str) -> tuple[list[Node], list[Node]]:
        """The ops that a rewrite added, and the tensors whose noise it lowers."""
        if kind == "smoothing":
            product = [nodes[name + smoothing.SUFFIX]] if name + smoothing.SUFFIX in nodes else []
            return product, product
        added = [nodes[name + side_branch.SIDE]]
        for node in added:
            sources = (each for each in node.all_input_nodes if side_branch.SIDE in each.name and each.name in nodes)
            added += [each for each in sources if each not in added]
        helped = [nodes[twin] for node in added if (twin := node.name.removesuffix(side_branch.SIDE)) != node.name]
        return [*added, nodes[name + side_branch.SUM]], helped
