"""The name that `etnpu.backends.transforms.strided.rank_rules` had in 0.1.0."""

import sys

from etnpu.backends.transforms.strided import rank_rules
from etnpu.backends.transforms.strided.rank_rules import *  # noqa: F403  (for type checkers)

sys.modules[__name__] = rank_rules
