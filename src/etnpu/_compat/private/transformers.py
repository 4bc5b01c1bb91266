"""The private names of transformers."""

from etnpu._compat.private.access import getter

gate_of = getter("_apply_gate")
