"""The registry that each shared family declares its rules in."""

from etnpu.backends.transforms.rewrite.rule import Registry

SHARED = Registry(default_trait="every backend")
rule = SHARED.rule
