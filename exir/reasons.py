"""The name that `etnpu.exir.backend.reasons` had in 0.1.0."""

import sys

from etnpu.exir.backend import reasons
from etnpu.exir.backend.reasons import *  # noqa: F403  (for type checkers)

sys.modules[__name__] = reasons
