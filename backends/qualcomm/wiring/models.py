from executorch.backends.qualcomm._passes import DecomposeFloorDivide

from etnpu.backends.qualcomm._passes import fold_weights, integer_division, integer_forms
from etnpu.backends.qualcomm._passes.decompose_missing_ops import DecomposeMissingOps
from etnpu.backends.qualcomm._passes.pass_list import Edit, first, last, replace
from etnpu.backends.qualcomm._passes.promote_operands import PromoteOperands
from etnpu.backends.qualcomm.builders.op_floor_divide import exact_on_integers
from etnpu.backends.qualcomm.builders.op_index import refusing_several_indices
from etnpu.backends.qualcomm.builders.op_log import in_float_on_small_ranges
from etnpu.backends.qualcomm.builders.op_to import quantizing_integers
from etnpu.backends.qualcomm.quantizer import attention_masks
from etnpu.backends.transforms.flatten_index import FlattenIndex, WrapNegativeIndices
from etnpu.backends.transforms.fold_constants import FoldConstants
from etnpu.backends.transforms.lift_folded_constants import LiftFoldedConstants
from etnpu.exir.seam import EntryPointSeam, EntrySeam, Seam

_QNN = "executorch.backends.qualcomm"
_BUILDERS = f"{_QNN}.builders.node_visitor_manager:_node_visitor_dict"

ANNOTATION: list[Edit] = [
    # Only HTP's quantized Gather misreads negative positions.
    first(FoldConstants, DecomposeMissingOps, FlattenIndex, WrapNegativeIndices, PromoteOperands),
    last(FoldConstants),
]
EXPORT: list[Edit] = [
    first(FoldConstants, DecomposeMissingOps, FlattenIndex, PromoteOperands),
    replace(DecomposeFloorDivide),
    last(FoldConstants, LiftFoldedConstants),
]
PREPROCESS: list[Edit] = []
BUILDERS: list[type] = []
SEAMS: list[Seam] = [
    Seam(f"{_QNN}.quantizer.quantizer:QnnQuantizer.transform_for_annotation", fold_weights.before_annotation),
    EntryPointSeam("executorch.exir.program._program:to_edge_transform_and_lower", fold_weights.before_lowering),
    Seam(f"{_QNN}.quantizer.quantizer:QnnQuantizer._replace_inf", attention_masks.with_mask_observers),
    Seam(f"{_QNN}._passes:DecomposeDivMode.call", integer_division.integers_first),
    Seam(f"{_QNN}._passes:DecomposeRemainder.call", integer_division.integers_first),
    Seam(f"{_QNN}._passes:I64toI32.call", integer_forms.before_narrowing),
    EntrySeam(_BUILDERS, in_float_on_small_ranges, "aten.log.default"),
    EntrySeam(_BUILDERS, exact_on_integers, "aten.floor_divide.default"),
    EntrySeam(_BUILDERS, refusing_several_indices, "aten.index.Tensor"),
    EntrySeam(_BUILDERS, quantizing_integers, "aten._to_copy.default"),
    EntrySeam(_BUILDERS, quantizing_integers, "dim_order_ops._to_dim_order_copy.default"),
]
