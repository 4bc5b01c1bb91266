"""Every attribute of ExecuTorch's Arm backend that `etnpu.install()` changes."""

from etnpu.backends.arm._passes.wiring import PASS_SEAMS
from etnpu.exir.seam import Seam

SEAMS: list[Seam] = [
    *PASS_SEAMS,
]
