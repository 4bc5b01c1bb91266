"""Every pass that a QNN graph goes through, in order. `stock.X` is ExecuTorch's, and the rest are etnpu's.

One of stock's runs only if its backend, or the user's `passes_job`, has it. One of ours runs whatever those say,
right before the next of stock's that does. A pass that this page lacks keeps the place that `dep_table` gives it.
"""

from executorch.backends.transforms.decompose_sdpa import DecomposeScaledDotProductAttention

from etnpu._compat.private.qualcomm import stock
from etnpu.backends.qualcomm._passes import fusion_checks
from etnpu.backends.qualcomm._passes.bfloat16 import Bfloat16AsFloat16, WidenHalves
from etnpu.backends.qualcomm._passes.cached_attention import AttendToHtpCaches
from etnpu.backends.qualcomm._passes.choose_layouts import ChooseLayouts, LayoutTransform
from etnpu.backends.qualcomm._passes.decompose_attention import DecomposeAttention
from etnpu.backends.qualcomm._passes.decompose_unencodable_qdq import DecomposeUnencodableQdq
from etnpu.backends.qualcomm._passes.fold_scales import FoldScales
from etnpu.backends.qualcomm._passes.fuse_consecutive_cast import FuseConsecutiveCast
from etnpu.backends.qualcomm._passes.i64_to_i32 import I64toI32
from etnpu.backends.qualcomm._passes.match_operand_encodings import MatchOperandEncodings
from etnpu.backends.qualcomm._passes.recompose_pixel_unshuffle import RecomposePixelUnshuffle
from etnpu.backends.qualcomm._passes.recompose_rms_norm import RecomposeRmsNorm
from etnpu.backends.qualcomm._passes.reduce_htp_rank import ReduceHtpRank
from etnpu.backends.qualcomm._passes.remove_redundancy import RemoveRedundancy
from etnpu.backends.qualcomm._passes.rule_passes import (
    AnnotationRules,
    DelegateRules,
    EdgeRules,
    EncodedRules,
    ExportRules,
    FoldWeights,
    FunctionalizeForRules,
    LaidOutRules,
)
from etnpu.backends.qualcomm._passes.separate_quantized_sums import SeparateQuantizedSums
from etnpu.backends.qualcomm._passes.simplify_index_transposes import SimplifyIndexTransposes
from etnpu.backends.qualcomm._passes.split_heads import SplitHtpHeads
from etnpu.backends.qualcomm._passes.unpack_projections import UnpackProjections
from etnpu.backends.transforms.decompose_as_strided import DecomposeAsStrided
from etnpu.backends.transforms.folding.fold_constants import FoldConstants
from etnpu.backends.transforms.folding.fold_renorms import FoldRenorms
from etnpu.backends.transforms.folding.lift_folded_constants import LiftFoldedConstants
from etnpu.backends.transforms.folding.unpack_checkpoint import UnpackCheckpoint
from etnpu.backends.transforms.narrow_work import NarrowWork
from etnpu.backends.transforms.ranges.angles import ReduceAngles
from etnpu.backends.transforms.ranges.wide_integers import PinWideIntegers
from etnpu.backends.transforms.regions import InlineRegions
from etnpu.backends.transforms.strided.functionalize import Functionalize

# fmt: off
ANNOTATION = (
    InlineRegions,
    UnpackCheckpoint,
    FoldRenorms,
    WidenHalves,
    FoldWeights,
    Functionalize,
    AttendToHtpCaches,
    PinWideIntegers,
    ReduceAngles,
    DecomposeAsStrided,  # While the graph still has eager's strides.
    NarrowWork,
    ReduceHtpRank,
    FoldConstants,  # A rule would turn one constant op into several.
    AnnotationRules,
    FoldWeights,  # What the rules have done to weights.
    stock.DecomposeHardsigmoid, stock.DecomposeReciprocal, stock.RecomposeHadamard, stock.RemoveRedundancy,
    stock.RecomposePixelUnshuffle, stock.RecomposeRmsNorm, stock.ReplaceArangeArgs, stock.DecomposeAcos,
    stock.DecomposeAddmm, stock.DecomposeAtan2, stock.DecomposeBinaryAlpha, stock.DecomposeCDist, stock.DecomposePDist,
    stock.DecomposeDiagonal, stock.DecomposeDivMode, stock.DecomposeMaxPool3d, stock.DecomposePad,
    DecomposeScaledDotProductAttention, stock.DecomposeRoll, stock.DecomposeSilu, stock.DecomposeTan,
    stock.DecomposeThreshold, stock.DecomposeTriu, stock.DecomposeTrunc, stock.DecomposeVar, stock.DecomposeEinsum,
    stock.DecomposeEmpty, stock.DecomposeExpM1, stock.DecomposeFill, stock.DecomposeGlu,
    stock.DecomposeHyperbolicVariants, stock.DecomposeRemainder, stock.DecomposeSelectScatter,
    stock.DecomposeLinalgVectorNorm, stock.DecomposeLogVariants,
    AnnotationRules,  # For what stock's have made, while numbers are still numbers.
    stock.LiftConstantScalarOperands, stock.InsertReshapeForReduceOps, stock.ConvertLinearToConv2d,
    FoldConstants,
)

EXPORT = (
    InlineRegions,
    UnpackCheckpoint,
    FoldRenorms,
    Bfloat16AsFloat16,
    DecomposeUnencodableQdq,
    FunctionalizeForRules,
    AttendToHtpCaches,
    PinWideIntegers,
    ReduceAngles,
    DecomposeAsStrided,
    NarrowWork,
    ReduceHtpRank,
    FoldConstants,
    ExportRules,
    stock.DecomposeHardsigmoid, stock.DecomposeReciprocal, stock.ConvertComplexStft, stock.DecomposeBinaryAlpha,
    stock.DecomposeCDist, stock.DecomposePDist, stock.DecomposePad, DecomposeScaledDotProductAttention,
    stock.DecomposeRoll, stock.DecomposeSelectScatter, stock.DecomposeThreshold, stock.DecomposeTriu,
    stock.DecomposeLinalgVectorNorm, stock.DecomposeEmpty, stock.DecomposeExpM1, stock.DecomposeFill,
    stock.DecomposeVar, stock.ConvertSquareToPow,
    ExportRules,
    SeparateQuantizedSums,
    stock.LiftConstantScalarOperands, stock.InsertReshapeForReduceOps,
    FoldConstants,
    LiftFoldedConstants,
)

EDGE = (
    EdgeRules,  # Before stock drops a clone, or divides integers as floats.
    stock.Remove0DTensor, stock.RemoveRedundancy, stock.AnnotateAvgPool1D, stock.AnnotateStack, stock.AnnotateUnbind,
    stock.DecomposeAcos, stock.DecomposeAddmm, stock.DecomposeAny, stock.DecomposeAtan2, stock.DecomposePDist,
    stock.DecomposeDiagonal, stock.DecomposeDivMode, stock.DecomposeHyperbolicVariants, stock.DecomposeLogVariants,
    stock.DecomposeMaxPool3d, stock.DecomposePad, stock.DecomposeRemainder, stock.DecomposeTan, stock.DecomposeTrunc,
    EdgeRules,  # For what stock's have made, while int64 is still int64.
    stock.I64toI32, stock.RecomposePixelUnshuffle, stock.RecomposeRmsNorm, stock.DecomposeReciprocal,
    ReduceHtpRank,  # For what only decomposition shows. After the fusions, and while Q and DQ are still nodes.
    stock.AnnotateQuantAttrs, stock.FoldQDQ, stock.DecomposeColIm, stock.ExpandBroadcastTensorShape,
    stock.FixedLinearKeepDim, stock.FuseBatchNormWithConv, stock.FuseConsecutiveReshape,
    EncodedRules,
    stock.CanonicalizeConv, stock.LayoutTransform, stock.AnnotateGetAttr, stock.InsertCastForFpActQuantizedWeight,
    stock.ResolveDebugHandle,
)

# On each delegate's graph, once it is partitioned.
PREPROCESS = (
    stock.FoldQDQ, stock.ConvertMhaToSha,
    MatchOperandEncodings,
    stock.InsertRequantize, stock.InsertIOQDQ,
    UnpackProjections,
    FoldScales,  # While all heads still share each product.
    SplitHtpHeads,
    DelegateRules,
    ChooseLayouts,
    stock.LayoutTransform, stock.FuseConsecutiveCast,
    SimplifyIndexTransposes,
    stock.FuseConsecutiveTranspose,
    LaidOutRules,
)
# fmt: on

# What runs in the place of one of stock's. With None, one of ours has done its job.
REPLACED: dict[type, type | None] = {
    stock.AnnotateStack: None,
    stock.AnnotateUnbind: None,
    stock.DecomposeAsStrided: None,
    stock.DecomposeFloorDivide: None,
    stock.DecomposeLinalgVectorNorm: None,
    stock.DecomposeMinMaxDim: None,
    stock.DecomposeWrapWithAutocast: None,
    stock.RecomposePadMaxPool2d: None,
    DecomposeScaledDotProductAttention: DecomposeAttention,
    stock.FuseBatchNormWithConv: fusion_checks.FuseBatchNormWithConv,
    stock.FuseConsecutiveCast: FuseConsecutiveCast,
    stock.I64toI32: I64toI32,
    stock.RemoveRedundancy: RemoveRedundancy,
    stock.LayoutTransform: LayoutTransform,
    stock.RecomposeHadamard: fusion_checks.RecomposeHadamard,
    stock.RecomposePixelUnshuffle: RecomposePixelUnshuffle,
    stock.RecomposeRmsNorm: RecomposeRmsNorm,
}
# In an HTP delegate, SplitHtpHeads and ChooseLayouts do the job of these.
DONE_IN_HTP_DELEGATES = stock.ConvertMhaToSha, stock.LayoutTransform, stock.FuseConsecutiveTranspose

# GPU and LPAI get the rest, which are about soundness.
FOR_HTP_ONLY = {
    *(FoldWeights, FoldConstants, LiftFoldedConstants, ReduceHtpRank, SeparateQuantizedSums),
    *(WidenHalves, Bfloat16AsFloat16, MatchOperandEncodings, ChooseLayouts, SimplifyIndexTransposes),
    *(UnpackProjections, FoldScales, SplitHtpHeads, ReduceAngles, AttendToHtpCaches, NarrowWork),
}
