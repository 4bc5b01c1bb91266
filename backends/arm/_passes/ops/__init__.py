"""The forms of ops that Arm's backend gets wrong or fails on, by family. Importing a family declares its rules."""

from etnpu.backends.arm._passes.ops import arithmetic, types, windows
from etnpu.backends.arm._passes.ops.registry import RULES, rules_for

__all__ = ["RULES", "arithmetic", "rules_for", "types", "windows"]
