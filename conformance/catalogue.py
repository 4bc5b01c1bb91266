"""Writes the manual's tables of rules from the registries: `make docs`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from etnpu.backends.arm._passes import ops as arm
from etnpu.backends.qualcomm._passes import ops as htp
from etnpu.backends.transforms.cpu import rules as cpu
from etnpu.backends.transforms.ops import SHARED
from etnpu.backends.transforms.rewrite.rule import Rule

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
MARK = "<!-- `make docs` writes the rest of this page from the rules. -->"
MOST_NAMES = 8


def page() -> str:
    written_by_hand, _, _ = PAGE.read_text(encoding="utf-8").partition(MARK)
    return written_by_hand + "\n".join([MARK, *_sections()]) + "\n"


def _sections() -> Iterator[str]:
    yield "\n## Rules for HTP"
    for family, title in htp.FAMILIES.items():
        yield from _table(f"### {title}", [rule for rule in htp.RULES.rules.values() if rule.family == family])
    yield from _table("## Rules for Arm", [rule for rule in arm.RULES.rules.values() if rule.name not in SHARED.rules])
    yield from _table("## Rules for the CPU's kernels", cpu.RULES.rules.values())


def _table(heading: str, rules: Iterable[Rule]) -> Iterator[str]:
    yield f"\n{heading}\n\n| Rule | Ops | For | Why | What happens | The fix needs |"
    yield "| --- | --- | --- | --- | --- | --- |"
    for rule in rules:
        why, needs = f"{rule.why.cause}: {rule.why.symptom.value}", "; ".join(need.label for need in rule.needs)
        cells = f"`{rule.name}`", _ops(rule), _targets(rule), why, _text(rule), needs
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _ops(rule: Rule) -> str:
    names = list(dict.fromkeys(f"`{getattr(op, 'overloadpacket', op).__name__}`" for op in rule.ops))
    more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
    return ", ".join(names[:MOST_NAMES]) + more or "Any"


def _targets(rule: Rule) -> str:
    if rule.name in SHARED.rules and rule.name in arm.RULES.rules:
        return "HTP and Arm"
    return str(getattr(rule.on, "value", rule.on))


def _text(rule: Rule) -> str:
    text = " ".join(rule.text.split())
    if rule.fix or not rule.otherwise.reason:
        return text
    return f"{text} It is refused." if rule.on == cpu.CPU else f"{text} It runs on the CPU."


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
