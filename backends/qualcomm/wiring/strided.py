from executorch.backends.qualcomm import _passes as stock

from etnpu.backends.qualcomm._passes.lengthen_paired_slices import LengthenPairedSlices
from etnpu.backends.qualcomm._passes.pass_list import Edit, after, first, replace
from etnpu.backends.qualcomm._passes.plain_errors import raising_value_errors
from etnpu.backends.qualcomm._passes.reduce_htp_rank import ReduceHtpRank, after_reducing_rank
from etnpu.backends.transforms.decompose_as_strided import DecomposeAsStrided
from etnpu.exir.seam import Seam

_PASSES = "executorch.backends.qualcomm._passes"

# Strided views go first, while the graph has eager's strides, and again for what an autocast block held.
ANNOTATION: list[Edit] = [
    replace(stock.DecomposeAsStrided, DecomposeAsStrided),
    first(DecomposeAsStrided, ReduceHtpRank),
]
EXPORT: list[Edit] = [replace(stock.DecomposeAsStrided, DecomposeAsStrided), first(DecomposeAsStrided, ReduceHtpRank)]
PREPROCESS: list[Edit] = [after(stock.InsertRequantize, LengthenPairedSlices)]
BUILDERS: list[type] = []
SEAMS: list[Seam] = [
    Seam(f"{_PASSES}:AnnotateQuantAttrs.call", after_reducing_rank),
    Seam(f"{_PASSES}.qnn_pass_manager:QnnPassManager._transform", raising_value_errors),
]
