from etnpu.exir.seam import Seam

PASS_SEAMS: list[Seam] = []
