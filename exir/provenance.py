"""The name that `etnpu.exir.program.provenance` had in 0.1.0."""

import sys

from etnpu.exir.program import provenance
from etnpu.exir.program.provenance import *  # noqa: F403  (for type checkers)

sys.modules[__name__] = provenance
