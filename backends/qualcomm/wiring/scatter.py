from executorch.backends.qualcomm import _passes as stock

from etnpu.backends.qualcomm._passes import fusion_checks as fusions
from etnpu.backends.qualcomm._passes.detach_full_like import DetachFullLike
from etnpu.backends.qualcomm._passes.edge_hooks import preceded_by, running
from etnpu.backends.qualcomm._passes.expand_pow_base import ExpandPowBase
from etnpu.backends.qualcomm._passes.fuse_consecutive_cast import FuseConsecutiveCast
from etnpu.backends.qualcomm._passes.index_casts import following_their_scatter
from etnpu.backends.qualcomm._passes.keep_conversions import KeepConversions
from etnpu.backends.qualcomm._passes.lower_scatter_reductions import LowerScatterReductions
from etnpu.backends.qualcomm._passes.match_operand_encodings import MatchOperandEncodings
from etnpu.backends.qualcomm._passes.normalize_scatter import NormalizeScatter
from etnpu.backends.qualcomm._passes.pass_list import Edit, after, before, first, last
from etnpu.backends.qualcomm._passes.recompose_pad_maxpool2d import RecomposePadMaxPool2d
from etnpu.backends.qualcomm._passes.rewrite_pad_border import RewritePadBorder
from etnpu.backends.qualcomm._passes.separate_quantized_sums import SeparateQuantizedSums
from etnpu.backends.qualcomm._passes.simplify_index_transposes import SimplifyIndexTransposes
from etnpu.backends.qualcomm.builders import unread_inputs
from etnpu.backends.qualcomm.builders.encoding import saturating
from etnpu.backends.qualcomm.builders.op_copy import declaring_outputs
from etnpu.backends.qualcomm.builders.op_index_put import keeping_data_encoding
from etnpu.backends.qualcomm.builders.op_scatter_elements import ScatterElements
from etnpu.backends.qualcomm.quantizer import shared_encoding
from etnpu.exir.seam import EntrySeam, Seam

_QNN = "executorch.backends.qualcomm"
_PASSES = f"{_QNN}._passes"
_BUILDERS = f"{_QNN}.builders.node_visitor_manager:_node_visitor_dict"

# First, so that a constant scatter can be folded, and again for what an autocast block held.
ANNOTATION: list[Edit] = [first(NormalizeScatter), before(stock.LiftConstantScalarOperands, NormalizeScatter)]
EXPORT: list[Edit] = [
    first(NormalizeScatter),
    before(stock.LiftConstantScalarOperands, NormalizeScatter, LowerScatterReductions, SeparateQuantizedSums),
]
PREPROCESS: list[Edit] = [
    before(stock.InsertRequantize, MatchOperandEncodings),
    after(stock.InsertIOQDQ, ExpandPowBase),
    after(stock.FuseConsecutiveCast, SimplifyIndexTransposes),
    last(RewritePadBorder),
]
BUILDERS: list[type] = [ScatterElements]
SEAMS: list[Seam] = [
    *(
        EntrySeam(f"{_QNN}.quantizer.annotators.htp_rules:_RULES", extend, op)
        for op, extend in shared_encoding.RULES.items()
    ),
    EntrySeam(_BUILDERS, keeping_data_encoding, "aten.index_put.default"),
    EntrySeam(_BUILDERS, declaring_outputs, "aten.copy.default"),
    Seam(f"{_QNN}.qnn_preprocess:_check_io_binding", unread_inputs.reading_every_input),
    Seam(f"{_QNN}.qnn_preprocess:QnnBackend._build_op_wrappers", unread_inputs.with_readers),
    Seam(f"{_PASSES}:RemoveRedundancy.call", preceded_by(DetachFullLike, KeepConversions)),
    Seam(f"{_PASSES}:I64toI32._cast_op_args_to_i64", following_their_scatter),
    Seam(f"{_QNN}.builders.node_visitor:NodeVisitor.get_quant_tensor_value", saturating),
    Seam(f"{_PASSES}:RecomposeRmsNorm.__init__", fusions.taking_edge_program),
    Seam(f"{_PASSES}:RecomposeRmsNorm.call", running(fusions.sound_rms_norm)),
    Seam(f"{_PASSES}:RecomposePixelUnshuffle.call", running(fusions.sound_pixel_unshuffle)),
    Seam(f"{_PASSES}:RecomposePadMaxPool2d.call", running(lambda _: RecomposePadMaxPool2d())),
    Seam(f"{_PASSES}:FuseConsecutiveCast.call", running(lambda _: FuseConsecutiveCast())),
    Seam(f"{_PASSES}:RecomposeHadamard._is_hadamard_transform", fusions.checking_hadamard),
    Seam(f"{_PASSES}:FuseBatchNormWithConv.can_fuse", fusions.checking_batch_norm),
]
