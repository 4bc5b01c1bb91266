"""The name that `etnpu.exir.backend.validation` had in 0.1.0."""

import sys

from etnpu.exir.backend import validation
from etnpu.exir.backend.validation import *  # noqa: F403  (for type checkers)

sys.modules[__name__] = validation
