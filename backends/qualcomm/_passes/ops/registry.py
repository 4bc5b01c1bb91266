"""The registry that each family declares its rules in."""

from etnpu.backends.qualcomm.utils.target import Target, Trait
from etnpu.backends.transforms.rewrite.rule import Registry, RuleSet, Stage
from etnpu.backends.transforms.rewrite.why import Grounds

QNN_2_51_FAULT = Grounds("Fault of HTP, seen on QNN 2.51")
RULES = Registry(default_trait=Trait.HTP)
rule, unfixable = RULES.rule, RULES.unfixable


def rules_for(target: Target, at: Stage | None = None) -> RuleSet:
    return RULES.rules_for(target.traits, target.options, at)
