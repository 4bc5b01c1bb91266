"""The name that `etnpu.backends.transforms.layout.propagate_view_copy_permute_pass` had in 0.1.0."""

import sys

from etnpu.backends.transforms.layout import propagate_view_copy_permute_pass
from etnpu.backends.transforms.layout.propagate_view_copy_permute_pass import *  # noqa: F403  (for type checkers)

sys.modules[__name__] = propagate_view_copy_permute_pass
