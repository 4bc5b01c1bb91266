"""Every attribute of exir that `etnpu.install()` changes."""

from etnpu.exir.seam import Seam
from etnpu.exir.speed.wiring import SPEED_SEAMS

SEAMS: list[Seam] = [
    *SPEED_SEAMS,
]
