"""Takes the cause that a check has found out of the next lowering."""

from __future__ import annotations

import functools
import warnings

from torch.fx import Node

from etnpu._lower.compilation import Compiled
from etnpu._lower.job import Job
from etnpu._lower.preparation import prepare
from etnpu._lower.prepared import Prepared
from etnpu._verify import advice
from etnpu._verify.backend_fault import Fault
from etnpu._verify.diagnosis import Finding
from etnpu._verify.drift import Drift
from etnpu._verify.result import percent
from etnpu.backends.transforms.rewrite.driver import fired_rules, without_rules
from etnpu.exir.backend.faults import Exile, Exiles
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.op import call_key
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.reasons import Cause, Reason, is_pinned, pin_to_cpu


class WrongResult(Exception):
    def __init__(self, finding: Finding, compiled: Compiled) -> None:
        self.finding, self.compiled = finding, compiled


class Mender:
    """Holds what the next round lowers: the float `programs`, and the `exiles` among their edge nodes."""

    def __init__(self, job: Job) -> None:
        self.job, self.rounds = job, 1
        self.programs = {name: method.program for name, method in job.methods.items()}
        self._rewrites: list[str] = []
        self._turned_off: set[tuple[str, str, str]] = set()

    @functools.cached_property
    def prepared(self) -> Prepared:
        return prepare(self.job, self.programs)

    @functools.cached_property
    def exiles(self) -> Exiles:
        return Exiles() if self.prepared.compiled is None else self.prepared.compiled.exiles

    @property
    def done(self) -> list[str]:
        return [*self._rewrites, *(exile.note for exile in self.exiles)]

    def mend(self, wrong: WrongResult, _is_last_chance: bool) -> bool:
        """Whether the next round will differ. Quantization error is left alone: the CPU would make it too."""
        finding, method = wrong.finding, wrong.finding.verification.method or "forward"
        if not self.job.settings.mend:
            return False
        if finding.fault and finding.finder:
            differs = self.exiles.add(
                method, self._exile([finding.fault, *finding.finder.failing_alike(finding.fault)])
            )
        else:
            is_rewrite = finding.verification.cause == "rewrite"
            differs = is_rewrite and finding.drift is not None and self._undo_rewrite(method, finding.drift)
        self.rounds += differs
        return differs

    def _exile(self, faults: list[Fault]) -> Exile:
        first, what = faults[0], advice.what_it_does(faults[0])
        reason = Reason(Cause.CRASH if first.crash else Cause.WRONG_RESULT, f"it {what}")
        note = _counted(
            f"On {self.job.chip.name}, {describe(first.ops[0])} {what}. It now runs on the CPU", len(faults)
        )
        return Exile([node for fault in faults for node in fault.ops], reason, note)

    def _undo_rewrite(self, method: str, drift: Drift) -> bool:
        """First without the rules that rewrote the op, and if that does not help, without the NPU."""
        program = copy_without_weights(self.programs[method])
        source = next(node for node in program.graph.nodes if node.name == drift.source.name)
        calls = [node for node in program.graph.nodes if _is_same_call(node, source)]
        fired = fired_rules(drift.lowered) or [rule for piece in drift.pieces for rule in fired_rules(piece)]
        rules = [rule for rule in dict.fromkeys(fired) if (method, source.name, rule) not in self._turned_off]
        wrong = f"{describe(source)} is off by {percent(drift.error)} after"
        if rules:
            for node in calls:
                without_rules(node, *rules)
                self._turned_off.update((method, node.name, rule) for rule in rules)
            self._note(
                f"This is a bug in etnpu: {wrong} the rewrite {', '.join(rules)}, now turned off for it", len(calls)
            )
        elif not is_pinned(source):
            for node in calls:
                pin_to_cpu(node, Reason(Cause.WRONG_RESULT, f"its form for the NPU is off by {percent(drift.error)}"))
            self._note(f"The {wrong} the graph's rewrites. It now runs on the CPU", len(calls))
        else:
            return False
        self.programs = {**self.programs, method: program}
        del self.prepared, self.exiles  # The edge nodes get other names.
        return True

    def _note(self, text: str, calls: int) -> None:
        self._rewrites.append(_counted(text, calls))
        warnings.warn(self._rewrites[-1], stacklevel=1)


def _counted(text: str, calls: int) -> str:
    return text + (f", with {calls - 1} more such call{'s' * (calls > 2)}." if calls > 1 else ".")


def _is_same_call(node: Node, other: Node) -> bool:
    if node.target != other.target or any("val" not in each.meta for each in (node, *node.all_input_nodes)):
        return node is other
    return call_key(node) == call_key(other)
