"""The forms of ops that Arm's backend gets wrong or fails on, by family. Importing a family declares its rules."""

from etnpu.backends.arm._passes.ops import arithmetic, attention, convolutions, types
from etnpu.backends.arm._passes.ops.registry import RULES, rules_for
from etnpu.backends.transforms.ops import SHARED

# Stock lowers these as well or better.
NATIVE = (
    *("softplus", "lower_triangle", "repeat_interleave"),
    *("arcsine", "inverse_hyperbolic", "logit", "max_pool_by_lookups", "vector_norm"),
)
RULES.include(SHARED, but=NATIVE)

__all__ = ["RULES", "arithmetic", "attention", "convolutions", "rules_for", "types"]
