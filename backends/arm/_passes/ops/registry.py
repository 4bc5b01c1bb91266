"""The registry that each family of Arm's rules is declared in."""

from __future__ import annotations

import enum

from executorch.backends.arm.tosa.specification import TosaSpecification

from etnpu.backends.transforms.rewrite.rule import Registry, RuleSet, Stage
from etnpu.exir import options


class Profile(enum.Enum):
    """What a rule can be for. The values are the manual's words."""

    EVERY = "every TOSA profile"
    FP = "the FP profile"
    ONLY_FP = "the FP profile without INT"
    U55 = "Ethos-U55 and U65"


RULES = Registry(default_trait=Profile.EVERY)
rule, unfixable = RULES.rule, RULES.unfixable


def rules_for(spec: TosaSpecification, at: Stage | None = None) -> RuleSet:
    has = {Profile.EVERY: True, Profile.FP: spec.support_float(), Profile.ONLY_FP: not spec.support_integer()}
    has[Profile.U55] = spec.is_U55_subset
    return RULES.rules_for({profile for profile, holds in has.items() if holds}, options.current(), at)
