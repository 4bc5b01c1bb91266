"""The name that `etnpu.backends.transforms.strided.reduce_rank` had in 0.1.0."""

import sys

from etnpu.backends.transforms.strided import reduce_rank
from etnpu.backends.transforms.strided.reduce_rank import *  # noqa: F403  (for type checkers)

sys.modules[__name__] = reduce_rank
