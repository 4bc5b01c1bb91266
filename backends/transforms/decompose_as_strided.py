"""The name that `etnpu.backends.transforms.strided.decompose_as_strided` had in 0.1.0."""

import sys

from etnpu.backends.transforms.strided import decompose_as_strided
from etnpu.backends.transforms.strided.decompose_as_strided import *  # noqa: F403  (for type checkers)

sys.modules[__name__] = decompose_as_strided
