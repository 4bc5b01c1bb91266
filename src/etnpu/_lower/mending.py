"""Takes the cause that a check has found out of the next lowering."""

from __future__ import annotations

import warnings
from collections import defaultdict

from torch.fx import Node

from etnpu._lower.job import Job
from etnpu._lower.reproduction import save_reproduction
from etnpu._report.collect import describe_op
from etnpu._verify import advice
from etnpu._verify.backend_fault import Fault
from etnpu._verify.diagnosis import Finding
from etnpu._verify.drift import Drift
from etnpu._verify.result import percent
from etnpu.backends.transforms.rewrite.driver import fired_rules, without_rules
from etnpu.exir.backend.skip_sets import ExplainedId
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.op import call_key
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.reasons import Cause, Reason, is_pinned, pin_to_cpu


class Mender:
    """Holds what the next round lowers: the float `programs`, and by method, the nodes `left_on_cpu`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.programs = {name: method.program for name, method in job.methods.items()}
        self.left_on_cpu: dict[str, set[str]] = defaultdict(set)
        self.done: list[str] = []
        self._turned_off: set[tuple[str, str, str]] = set()

    def keep_evidence(self, finding: Finding) -> None:
        if finding.fault and (folder := self.job.settings.reproductions) is not None:
            path = save_reproduction(finding.fault, finding.values, self.job, folder)
            warnings.warn(f"{path} lowers the op at fault alone, with none of the model's weights.", stacklevel=1)

    def mend(self, finding: Finding) -> bool:
        """Whether the next round will differ. Quantization error is left alone: the CPU would make it too."""
        method = finding.verification.method or "forward"
        if finding.fault and finding.finder:
            return self._leave_on_cpu(method, [finding.fault, *finding.finder.failing_alike(finding.fault)])
        if finding.drift and finding.verification.cause == "rewrite":
            return self._undo_rewrite(method, finding.drift)
        return False

    def _leave_on_cpu(self, method: str, faults: list[Fault]) -> bool:
        ids = {
            ExplainedId.of(describe_op(node).node_id, Reason(Cause.WRONG_RESULT, f"it {advice.what_it_does(fault)}"))
            for fault in faults
            for node in fault.ops
        }
        if ids <= self.left_on_cpu[method]:
            return False
        self.left_on_cpu[method] |= ids
        what = advice.what_it_does(faults[0])
        self._note(f"On {self.job.chip.name}, {describe(faults[0].ops[0])} {what}. It now runs on the CPU", len(faults))
        return True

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
        return True

    def _note(self, text: str, calls: int) -> None:
        others = f", with {calls - 1} more such call{'s' * (calls > 2)}" if calls > 1 else ""
        self.done.append(f"{text}{others}.")


def _is_same_call(node: Node, other: Node) -> bool:
    if node.target != other.target or any("val" not in each.meta for each in (node, *node.all_input_nodes)):
        return node is other
    return call_key(node) == call_key(other)
