"""The name that `etnpu.backends.transforms.strided.strided_plan` had in 0.1.0."""

import sys

from etnpu.backends.transforms.strided import strided_plan
from etnpu.backends.transforms.strided.strided_plan import *  # noqa: F403  (for type checkers)

sys.modules[__name__] = strided_plan
