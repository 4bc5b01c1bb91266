"""The registry that each family of Arm's rules is declared in."""

from __future__ import annotations

from etnpu.backends.arm.utils.target import Profile, Target
from etnpu.backends.transforms.rewrite.rule import Registry, RuleSet, Stage

RULES = Registry(default_trait=Profile.EVERY)
rule, unfixable = RULES.rule, RULES.unfixable


def rules_for(target: Target, at: Stage | None = None) -> RuleSet:
    return RULES.rules_for(target.traits, target.options, at)
