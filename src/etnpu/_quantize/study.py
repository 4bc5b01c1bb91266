"""The mixes of formats for one set of rewrites, from the cheapest to the most accurate."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import statistics
from collections.abc import Callable, Sequence

from torch.fx import Node

from etnpu._judge.goal import Run
from etnpu._judge.scores import Weigh
from etnpu._quantize.assignment import Assignment
from etnpu._quantize.encodings import Encodings
from etnpu._quantize.plan import Plan
from etnpu._quantize.selection import module_path
from etnpu._quantize.sensitivity import measure_sensitivity
from etnpu._quantize.simulation import Mix, Simulation
from etnpu._quantize.workbench import STAGE, WIDE, Workbench
from etnpu.backends.transforms.precision.formats import FLOAT, Format
from etnpu.exir.graph.op import Op

LADDER = (Format("8a8w"), WIDE, Format(FLOAT))
# In cycles, for noise as strong as the outputs. The two ends stand for the uniform mixes.
_PRICES = (0.0, *(2 ** (step / 3) for step in range(36, 140)), float("inf"))
_MOST_PROBED = 32  # samples


class Study:
    """`top` is the highest level that the search may choose. A user can keep an op above it."""

    def __init__(self, bench: Workbench, plan: Plan, top: int, weights: Sequence[Weigh | None]) -> None:
        self.bench, self.plan, self.top = bench, plan, top
        self.module = bench.rewritten(plan)
        self._kept = {node: bench.kept(node) for node in self.module.graph.nodes}
        self._formats = LADDER if LADDER[-1] in (*self._kept.values(), LADDER[top]) else LADDER[:-1]
        levels = [self._encodings(each) for each in self._formats]
        rounded = dict.fromkeys(self.module.graph.nodes, WIDE) if plan.compensated_rounding else {}
        self.simulation = Simulation(self.module, levels, bench.round_weights(self.module, rounded))
        probed = (sample for sample, _ in zip(bench.counted("measuring sensitivity"), range(_MOST_PROBED)))
        self.sensitivity = measure_sensitivity(self.simulation, probed, weights)
        self.assignment = Assignment(self.simulation, self.sensitivity, self._formats, bench.chip.costs, self._allowed)
        self.mix = functools.cache(self._mix)

    @property
    def last(self) -> int:
        return len(_PRICES) - 1

    def price(self, step: int) -> float:
        return _PRICES[step]

    def runner(self, step: int) -> Run:
        return functools.partial(self.simulation.outputs, self.mix(step))

    def first_step(
        self, is_enough: Callable[[Run], bool], most_noise: float, among: Sequence[int] = range(len(_PRICES))
    ) -> int | None:
        """The cheapest step that is enough, if accuracy grows with the price. None if not even the last is.

        A few samples can flatter a mix, so its expected noise must pass too, wherever that of the last step does.
        """
        verdicts: dict[tuple[int, ...], bool] = {}
        heeds_noise = self.assignment.noise(self.mix(self.last)) <= most_noise

        def passes(step: int) -> bool:
            if heeds_noise and self.assignment.noise(self.mix(step)) > most_noise:
                return False
            key = tuple(self.mix(step).values())
            if key not in verdicts:
                self.bench.announce(STAGE, f"trying mix {len(verdicts) + 1}")
                verdicts[key] = is_enough(self.runner(step))
            return verdicts[key]

        return next(iter(among[bisect.bisect_left(among, True, key=passes) :]), None)

    def cycles(self, step: int) -> float:
        return self.assignment.cycles(self.mix(step))

    def plan_at(self, step: int) -> Plan:
        ops = {node.name: self._formats[level].scheme for node, level in self.mix(step).items()}
        commonest = statistics.mode([*(each for each in ops.values() if each != FLOAT), self.plan.scheme])
        scheme = FLOAT if set(ops.values()) == {FLOAT} else commonest
        return dataclasses.replace(
            self.plan, scheme=scheme, ops=ops, modules={n.name: module_path(n) for n in self.mix(step)}
        )

    def _mix(self, step: int) -> Mix:
        if step in (0, self.last):
            return self.assignment.uniform(self.top if step else 0)
        return self.assignment.at_price(_PRICES[step])

    def _allowed(self, node: Node) -> tuple[int, int]:
        kept = self._kept[node]
        lowest = LADDER.index(kept) if kept else 0
        has_16_bits = self.top != 1 or self.bench.chip.has(Op(node), WIDE.scheme)
        return lowest, max(lowest, self.top if has_16_bits else 0)

    def _encodings(self, chosen: Format) -> Encodings:
        if chosen.scheme == FLOAT or chosen.scheme not in self.bench.chip.schemes:
            return Encodings(None)
        return Encodings(self.bench.observe(self.module, chosen).observers)
