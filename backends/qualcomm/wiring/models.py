from etnpu.backends.qualcomm._passes import fold_weights
from etnpu.backends.qualcomm._passes.pass_list import Edit, first, last
from etnpu.backends.transforms.fold_constants import FoldConstants
from etnpu.backends.transforms.lift_folded_constants import LiftFoldedConstants
from etnpu.exir.seam import EntryPointSeam, Seam

_QNN = "executorch.backends.qualcomm"

ANNOTATION: list[Edit] = [first(FoldConstants), last(FoldConstants)]
EXPORT: list[Edit] = [first(FoldConstants), last(FoldConstants, LiftFoldedConstants)]
PREPROCESS: list[Edit] = []
BUILDERS: list[type] = []
SEAMS: list[Seam] = [
    Seam(f"{_QNN}.quantizer.quantizer:QnnQuantizer.transform_for_annotation", fold_weights.before_annotation),
    EntryPointSeam("executorch.exir.program._program:to_edge_transform_and_lower", fold_weights.before_lowering),
]
