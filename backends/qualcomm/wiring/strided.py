from executorch.backends.qualcomm import _passes as stock

from etnpu.backends.qualcomm._passes.pass_list import Edit, first, replace
from etnpu.backends.transforms.decompose_as_strided import DecomposeAsStrided
from etnpu.exir.seam import Seam

# First, while the graph has eager's strides, and again for what an autocast block held.
ANNOTATION: list[Edit] = [replace(stock.DecomposeAsStrided, DecomposeAsStrided), first(DecomposeAsStrided)]
EXPORT: list[Edit] = [replace(stock.DecomposeAsStrided, DecomposeAsStrided), first(DecomposeAsStrided)]
PREPROCESS: list[Edit] = []
BUILDERS: list[type] = []
SEAMS: list[Seam] = []
