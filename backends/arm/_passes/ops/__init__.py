"""The forms of ops that Arm's backend gets wrong or fails on, by family. Importing a family declares its rules."""

import importlib

from etnpu.backends.arm._passes.ops.registry import RULES, rules_for
from etnpu.backends.transforms.ops import SHARED

# Where two families have a rule for one op, the earlier is asked first.
for _family in ("arithmetic", "attention", "types", "convolutions", "pools", "resizes", "layers", "tables"):
    importlib.import_module(f"{__name__}.{_family}")

# Stock lowers these as well or better.
NATIVE = (
    *("softplus", "lower_triangle", "repeat_interleave"),
    *("arcsine", "inverse_hyperbolic", "max_pool_by_lookups"),
)
RULES.include(SHARED, but=NATIVE)

__all__ = ["RULES", "rules_for"]
