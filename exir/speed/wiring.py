from etnpu.exir.seam import Seam

SPEED_SEAMS: list[Seam] = []
