"""The name that `etnpu.exir.backend.partition` had in 0.1.0."""

import sys

from etnpu.exir.backend import partition
from etnpu.exir.backend.partition import *  # noqa: F403  (for type checkers)

sys.modules[__name__] = partition
