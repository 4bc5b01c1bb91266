"""A rule states a form of an op once: how to know it, its fix, and what happens if the fix does not apply.

The rewrite, the partitioner's refusal, the report's reason, the tests and the manual's row all follow from it.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

import torch

from etnpu._compat.private.torch import OpOverload, OpOverloadPacket
from etnpu.backends.transforms.rewrite.samples import Sample
from etnpu.backends.transforms.rewrite.why import Why
from etnpu.exir.graph.op import Op, dtype_of, is_static, is_tensor
from etnpu.exir.graph.reasons import Cause, Reason
from etnpu.exir.options import Options

Form = Callable[[Op], object]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Stage(enum.Flag):
    """When a rule runs."""

    ANNOTATION = enum.auto()  # On ATen ops, before the quantizer, which then quantizes the pieces.
    EXPORT = enum.auto()  # On ATen ops, before decomposition, and between Q and DQ nodes if there are any.
    EDGE = enum.auto()  # After decomposition.
    ENCODED = enum.auto()  # After Q and DQ nodes have become encodings.
    DELEGATE = enum.auto()  # Inside a delegate.
    LAID_OUT = enum.auto()  # Inside a delegate, once its layouts are chosen.
    BUILD = enum.auto()  # In place of the op's builder. The fix makes the backend's own ops.
    ATEN = ANNOTATION | EXPORT


_AFTER_PARTITIONING = Stage.DELEGATE | Stage.LAID_OUT | Stage.BUILD


@dataclasses.dataclass(frozen=True)
class Need:
    """A condition of a fix, with its words for the report and the manual."""

    label: str
    holds: Form


def _is_all_float(op: Op) -> bool:
    dtypes = {dtype_of(node) if is_tensor(node) else None for node in op.node.all_input_nodes}
    return dtypes in ({torch.float32}, {torch.float16})


floats = Need("fp32 or fp16 operands", _is_all_float)
static_shapes = Need("static shapes, none empty", lambda op: all(is_static(t) and t.numel() for t in op.tensors))


@dataclasses.dataclass(frozen=True)
class Otherwise:
    """What becomes of a form that the fix has not removed."""

    reason: Reason | None  # If there is one, the node stays on the CPU.
    hidden_from: tuple[type, ...]  # Stock's passes that must not see the node.


def cpu(detail: str, cause: Cause = Cause.REJECTED, *, hidden_from: Sequence[type] = ()) -> Otherwise:
    """The backend would get the form wrong, so the partitioner refuses it."""
    return Otherwise(Reason(cause, detail), tuple(hidden_from))


def as_usual(*, hidden_from: Sequence[type]) -> Otherwise:
    """The form is safe to leave, as by default, but only where these passes do not see it."""
    return Otherwise(None, tuple(hidden_from))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    name: str
    text: str  # For the manual.
    family: str
    ops: tuple[Any, ...]  # Overloads, or packets for all of theirs. None at all stands for every op.
    # Returns what replaces the node, a Reason to keep it on the CPU, or None to decline.
    fix: Callable[[Op, Any], Any] | None
    why: Why
    samples: Sequence[Sample]
    on: Hashable  # The trait of the targets that have this rule.
    when: Form | None = None  # None for every call of the ops.
    needs: Sequence[Need] = ()
    otherwise: Otherwise = Otherwise(None, ())  # Safe to leave: exir decomposes the form, or the backend refuses it.
    at: Stage = Stage.ATEN
    keeps_encoding: bool = False  # Whether each float op that the fix builds gets the original's encoding.

    def __post_init__(self) -> None:
        if not (self.samples and self.text and isinstance(self.why, Why)):
            raise ValueError(f"The rule {self.name} needs samples, a docstring, and a `why` that has a symptom.")

    def matches(self, op: Op) -> bool:
        return self.when is None or bool(self.when(op))

    def unmet(self, op: Op) -> Need | None:
        return next((need for need in self.needs if not need.holds(op)), None)

    def applies(self, op: Op) -> bool:
        """Whether the fix is to be tried. Comparing dynamic sizes would fix them, so the form is not asked then."""
        if static_shapes in self.needs and not static_shapes.holds(op):
            return False
        return self.matches(op) and not self.unmet(op)

    def refusal(self, op: Op, *, is_turned_off: bool = False) -> Reason | None:
        """Why the partitioner must leave `op` on the CPU, if this rule says so."""
        reason = self.otherwise.reason
        if reason is None or not self.matches(op):
            return None
        unmet = self.unmet(op)
        if self.at & _AFTER_PARTITIONING and not unmet and not is_turned_off:
            return None  # The fix is still to come.
        return Reason(reason.cause, f"{reason.detail}, and the fix needs {unmet.label}") if unmet else reason

    @property
    def overloads(self) -> list[Any]:
        packets = (op for op in self.ops if isinstance(op, OpOverloadPacket))
        singles = [op for op in self.ops if isinstance(op, OpOverload)]
        return [*singles, *itertools.chain(*(packet.op_overloads() for packet in packets))]


class RuleSet:
    """Some rules by op. Each op's are in the order in which they were declared."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self._for_every_op = [rule for rule in rules if not rule.ops]
        self._hiders: dict[type, RuleSet] = {}
        named = defaultdict(set)
        for rule in rules:
            for overload in rule.overloads:
                named[overload].add(rule)
        self._by_op = {op: [rule for rule in rules if rule in own or not rule.ops] for op, own in named.items()}

    def hiding_from(self, stock_pass: type) -> RuleSet:
        if stock_pass not in self._hiders:
            hiders = [rule for rule in self.rules if issubclass(stock_pass, rule.otherwise.hidden_from)]
            self._hiders[stock_pass] = RuleSet(hiders)
        return self._hiders[stock_pass]

    def names(self, overload: Any) -> bool:
        return overload in self._by_op

    def of(self, op: Op) -> list[Rule]:
        overload = op.aten
        return [] if overload is None else self._by_op.get(overload, self._for_every_op)


class Registry:
    """A backend's rules. `default_trait` is the `on` of a rule that names none."""

    def __init__(self, default_trait: Hashable) -> None:
        self.rules: dict[str, Rule] = {}
        self._default_trait = default_trait
        self._sets: dict[Hashable, RuleSet] = {}

    def rule(self, *ops: Any, **fields: Any) -> Callable[[_Function], _Function]:
        """Declares the function as the fix of a form, with these fields of `Rule`. Its docstring is the manual's."""
        return lambda fix: self.declare(fix, ops=ops, fix=fix, **fields)

    def unfixable(self, *ops: Any, otherwise: Otherwise, **fields: Any) -> Callable[[_Function], _Function]:
        """Declares the function as the test for a form that has no fix."""
        return lambda form: self.declare(form, ops=ops, when=form, fix=None, otherwise=otherwise, at=Stage(0), **fields)

    def declare(self, function: _Function, **fields: Any) -> _Function:
        """Adds the rule that has the function's name and docstring."""
        text, family = inspect.getdoc(function) or "", function.__module__.rpartition(".")[2]
        self._register(Rule(name=function.__name__, text=text, family=family, **{"on": self._default_trait, **fields}))
        return function

    def include(self, shared: Registry, *, but: Collection[str] = ()) -> None:
        """Adds the rules of another registry, for the targets that have this one's default trait."""
        left_out = {shared.rules[name] for name in but}
        for rule in shared.rules.values():
            if rule not in left_out:
                self._register(dataclasses.replace(rule, on=self._default_trait))

    def rules_for(self, traits: Collection[Hashable], options: Options, at: Stage | None = None) -> RuleSet:
        """The rules of a target with these traits that are not turned off: all, or those that run at one stage."""
        off = options.disabled_rules
        if (key := (frozenset(traits), off, at)) not in self._sets:
            rules = (rule for rule in self.rules.values() if rule.on in traits and rule.name not in off)
            self._sets[key] = RuleSet([rule for rule in rules if at is None or rule.at & at])
        return self._sets[key]

    def _register(self, rule: Rule) -> None:
        for other in self.rules.values():
            if other.name == rule.name or _shadows(other, rule):
                both = " and ".join(f"{each.family}.{each.name}" for each in (other, rule))
                raise ValueError(f"The rules {both} claim the same form.")
        self.rules[rule.name] = rule
        self._sets.clear()


def _shadows(first: Rule, second: Rule) -> bool:
    """Whether `first` takes every call that `second` would get."""
    takes_all = first.when in (None, second.when) and set(first.needs) <= set(second.needs)
    is_same_place = bool(first.at & second.at) and first.on == second.on
    return takes_all and is_same_place and not set(first.overloads).isdisjoint(second.overloads)
