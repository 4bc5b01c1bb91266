"""The registry that each family declares its rules in."""

from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.rewrite.rule import Registry

RULES = Registry(default_trait=Trait.HTP)
rule, unfixable = RULES.rule, RULES.unfixable
