"""The rules for the forms of ops that QNN lacks, cannot quantize or gets wrong, one family to a file."""

import importlib

from etnpu.backends.qualcomm._passes.ops.registry import RULES, rules_for
from etnpu.backends.transforms import ops as shared

# Where two families have a rule for one op, the earlier is asked first.
FAMILIES = {
    "promotion": "Type promotion",
    "broadcasts": "Arithmetic beside views",
    "pointwise": "Elementwise ops",
    "activations": "Clamps and activations",
    "functions": "Elementary functions",
    "reduction": "Reductions",
    "index": "Indexing",
    "integer": "Masks and integers",
    "integer_forms": "Other ops on integers",
    "cast": "Casts",
    "conv": "Convolutions and linear layers",
    "conv_windows": "Padding and dilation of convolutions",
    "attention": "Attention",
    "norm": "Normalization layers",
    "squares": "Written-out norms",
    "average_pools": "Average pools",
    "max_pools": "Max pools",
    "resize": "Resizing",
    "cliffs": "Slow forms",
    "pad": "Padding",
    "fusions": "Ops that are kept apart by an op between them",
    "movement": "Copies",
    "dynamic": "Dynamic shapes",
    "scatter": "Scatter",
    "scatter_reduction": "Scatter with a reduction",
    "ranks": "Other ranks",
    "sorting": "Sorting",
    "nonfinite": "NaN and infinity",
}
for _family in FAMILIES:
    importlib.import_module(f"{__name__}.{_family}")
RULES.include(shared.SHARED)
importlib.import_module(f"{__name__}.decomposition")  # It gets what no other rule has taken.
FAMILIES |= {**shared.FAMILIES, "decomposition": "Any other op"}

__all__ = ["FAMILIES", "RULES", "rules_for"]
