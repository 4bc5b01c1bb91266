"""The name that `etnpu.backends.transforms.layout.crossings` had in 0.1.0."""

import sys

from etnpu.backends.transforms.layout import crossings
from etnpu.backends.transforms.layout.crossings import *  # noqa: F403  (for type checkers)

sys.modules[__name__] = crossings
