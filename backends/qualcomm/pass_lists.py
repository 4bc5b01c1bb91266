"""Where etnpu's passes go in the HTP pass manager's three lists."""

from executorch.backends.qualcomm import _passes as stock

from etnpu.backends.qualcomm._passes.choose_layouts import ChooseLayouts
from etnpu.backends.qualcomm._passes.decompose_missing_ops import DecomposeMissingOps
from etnpu.backends.qualcomm._passes.decompose_unencodable_qdq import DecomposeUnencodableQdq
from etnpu.backends.qualcomm._passes.expand_pow_base import ExpandPowBase
from etnpu.backends.qualcomm._passes.lengthen_paired_slices import LengthenPairedSlices
from etnpu.backends.qualcomm._passes.lower_scatter_reductions import LowerScatterReductions
from etnpu.backends.qualcomm._passes.match_operand_encodings import MatchOperandEncodings
from etnpu.backends.qualcomm._passes.misread_axes import CumsumAlongLastDim, ScaleBeforeExpanding
from etnpu.backends.qualcomm._passes.normalize_scatter import NormalizeScatter
from etnpu.backends.qualcomm._passes.pass_list import Edit, after, before, first, last, replace
from etnpu.backends.qualcomm._passes.promote_operands import PromoteOperands
from etnpu.backends.qualcomm._passes.reduce_htp_rank import ReduceHtpRank
from etnpu.backends.qualcomm._passes.rewrite_pad_border import RewritePadBorder
from etnpu.backends.qualcomm._passes.separate_quantized_sums import SeparateQuantizedSums
from etnpu.backends.qualcomm._passes.separate_shared_biases import SeparateSharedBiases
from etnpu.backends.qualcomm._passes.simplify_index_transposes import SimplifyIndexTransposes
from etnpu.backends.transforms.flatten_index import FlattenIndex, WrapNegativeIndices
from etnpu.backends.transforms.folding.fold_constants import FoldConstants
from etnpu.backends.transforms.folding.lift_folded_constants import LiftFoldedConstants
from etnpu.backends.transforms.strided.decompose_as_strided import DecomposeAsStrided

# Strided views go first, while the graph has eager's strides, and scatters before folding, which can then fold them.
# Both run again later, for what an autocast block held.
_LEADING = DecomposeAsStrided, ReduceHtpRank, NormalizeScatter, FoldConstants, DecomposeMissingOps, FlattenIndex

ANNOTATION: list[Edit] = [
    replace(stock.DecomposeAsStrided, DecomposeAsStrided),
    first(*_LEADING, WrapNegativeIndices, PromoteOperands),  # Only the quantized Gather misreads negative positions.
    before(stock.LiftConstantScalarOperands, NormalizeScatter, ScaleBeforeExpanding),
    last(FoldConstants, SeparateSharedBiases),
]
EXPORT: list[Edit] = [
    replace(stock.DecomposeAsStrided, DecomposeAsStrided),
    replace(stock.DecomposeFloorDivide),
    first(DecomposeUnencodableQdq, *_LEADING, PromoteOperands),
    before(stock.LiftConstantScalarOperands, NormalizeScatter, LowerScatterReductions, SeparateQuantizedSums),
    before(stock.LiftConstantScalarOperands, ScaleBeforeExpanding, CumsumAlongLastDim),
    last(FoldConstants, LiftFoldedConstants),
]
PREPROCESS: list[Edit] = [
    before(stock.InsertRequantize, MatchOperandEncodings),
    after(stock.InsertRequantize, LengthenPairedSlices),
    after(stock.InsertIOQDQ, ExpandPowBase),
    replace(stock.LayoutTransform, ChooseLayouts),
    after(stock.FuseConsecutiveCast, SimplifyIndexTransposes),
    replace(stock.FuseConsecutiveTranspose),
    last(RewritePadBorder),
]
