from etnpu.backends.qualcomm._passes.pass_list import Edit
from etnpu.exir.seam import Seam

ANNOTATION: list[Edit] = []
EXPORT: list[Edit] = []
PREPROCESS: list[Edit] = []
BUILDERS: list[type] = []
SEAMS: list[Seam] = []
