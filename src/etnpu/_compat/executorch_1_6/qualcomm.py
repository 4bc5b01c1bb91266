"""Every attribute of ExecuTorch's Qualcomm backend that `etnpu.install()` changes."""

from etnpu._compat.seam import EntrySeam, Seam, becomes
from etnpu.backends.qualcomm import compile_failures, lowering, pass_lists, sdk
from etnpu.backends.qualcomm._passes import (
    choose_layouts,
    fold_weights,
    fusion_checks,
    i64_to_i32,
    integer_division,
    integer_forms,
    recompose_pad_maxpool2d,
    spared_nodes,
)
from etnpu.backends.qualcomm._passes.decompose_min_max_dim import DecomposeMinMaxDim
from etnpu.backends.qualcomm._passes.detach_full_like import detach_full_like
from etnpu.backends.qualcomm._passes.fuse_consecutive_cast import FuseConsecutiveCast
from etnpu.backends.qualcomm._passes.index_casts import following_their_scatter
from etnpu.backends.qualcomm._passes.keep_conversions import keep_conversions
from etnpu.backends.qualcomm._passes.pass_list import edited
from etnpu.backends.qualcomm._passes.plain_errors import raising_value_errors
from etnpu.backends.qualcomm._passes.reduce_htp_rank import after_reducing_rank
from etnpu.backends.qualcomm._passes.spared_nodes import sparing
from etnpu.backends.qualcomm.builders import (
    encoding,
    op_copy,
    op_floor_divide,
    op_grid_sample,
    op_index,
    op_index_put,
    op_log,
    op_mul,
    op_resize,
    op_to,
    op_transpose,
    static_tensors,
    unread_inputs,
)
from etnpu.backends.qualcomm.builders.op_scatter_elements import ScatterElements
from etnpu.backends.qualcomm.partition import estimate, search
from etnpu.backends.qualcomm.quantizer import attention_masks, block_biases, shared_encoding
from etnpu.backends.qualcomm.speed import QNN_SPEEDUPS
from etnpu.backends.transforms.pass_hooks import preceded_by, running
from etnpu.exir.program.weights import lift_constants
from etnpu.exir.speed.scope import sped_up

_QNN = "executorch.backends.qualcomm"
_PARTITIONER = f"{_QNN}.partition.qnn_partitioner:QnnPartitioner"
_QUANTIZER = f"{_QNN}.quantizer.quantizer:QnnQuantizer"
_RULES = f"{_QNN}.quantizer.annotators.htp_rules:_RULES"
_PASSES = f"{_QNN}._passes"
_MANAGER = f"{_PASSES}.qnn_pass_manager:QnnPassManager"
_HTP_MANAGER = f"{_PASSES}.backends.htp.qnn_htp_pass_manager:QnnHtpPassManager"
_BUILDERS = f"{_QNN}.builders.node_visitor_manager:_node_visitor_dict"
_VISITOR = f"{_QNN}.builders.node_visitor:NodeVisitor"
_BACKEND = f"{_QNN}.qnn_preprocess:QnnBackend"
_CASTS = ("aten._to_copy.default", "dim_order_ops._to_dim_order_copy.default")

SEAMS: list[Seam] = [
    # The SDK, the entry points and the partitioner
    Seam(f"{_QNN}.utils.qnn_sdk_setup:_setup_qnn_sdk_locked", sdk.with_packaged_sdk),
    Seam(f"{_PARTITIONER}.generate_partitions", becomes(search.generate_partitions)),
    Seam(f"{_PARTITIONER}.ops_to_not_decompose", estimate.with_estimate),
    # The quantizer
    Seam(f"{_QUANTIZER}.transform_for_annotation", fold_weights.before_annotation),
    Seam(f"{_QUANTIZER}.transform_for_annotation", block_biases.before_annotation),
    Seam(f"{_QUANTIZER}._replace_inf", attention_masks.with_mask_observers),
    *(EntrySeam(_RULES, extend, op) for op, extend in shared_encoding.RULES.items()),
    # The pass manager
    Seam(f"{_PASSES}.qnn_pass_manager:lift_constant_tensor_pass", becomes(lift_constants)),
    Seam(f"{_MANAGER}._transform", lowering.reserving_names),
    Seam(f"{_MANAGER}._transform", raising_value_errors),
    Seam(f"{_MANAGER}.transform_for_export_pipeline", lowering.marking_prepared),
    Seam(f"{_HTP_MANAGER}.get_annotation_passes", edited(pass_lists.ANNOTATION)),
    Seam(f"{_HTP_MANAGER}.get_export_passes", edited(pass_lists.EXPORT)),
    Seam(f"{_HTP_MANAGER}.get_preprocess_passes", edited(pass_lists.PREPROCESS)),
    Seam(f"{_MANAGER}.transform_for_annotation_pipeline", sped_up(QNN_SPEEDUPS)),
    Seam(f"{_MANAGER}.transform_for_export_pipeline", sped_up(QNN_SPEEDUPS)),
    Seam(f"{_MANAGER}.transform_for_to_edge_pipeline", sped_up(QNN_SPEEDUPS)),
    # Stock's passes, whose classes stay because users name them in `passes_job` and `dep_table`
    Seam(f"{_PASSES}:AnnotateQuantAttrs.call", after_reducing_rank),
    Seam(f"{_PASSES}:CanonicalizeConv.call", sparing(spared_nodes.computed_conv_weights)),
    Seam(f"{_PASSES}:DecomposeCDist.call", sparing(spared_nodes.other_distances)),
    Seam(f"{_PASSES}:DecomposeColIm.call", sparing(spared_nodes.partial_windows)),
    Seam(f"{_PASSES}:DecomposeDivMode.call", preceded_by(integer_division.lower_integer_division)),
    Seam(f"{_PASSES}:DecomposeLinalgVectorNorm.call", sparing(spared_nodes.other_norms)),
    Seam(f"{_PASSES}:DecomposeMinMaxDim.call", running(lambda _: DecomposeMinMaxDim())),
    Seam(f"{_PASSES}:DecomposePad.call", sparing(spared_nodes.unbatched_3d_pads)),
    Seam(f"{_PASSES}:DecomposePDist.call", sparing(spared_nodes.other_distances)),
    Seam(f"{_PASSES}:DecomposeRemainder.call", preceded_by(integer_division.lower_integer_division)),
    Seam(f"{_PASSES}:FuseBatchNormWithConv.can_fuse", fusion_checks.checking_batch_norm),
    Seam(f"{_PASSES}:FuseConsecutiveCast.call", running(lambda _: FuseConsecutiveCast())),
    Seam(f"{_PASSES}:I64toI32.I64_OPS", i64_to_i32.with_scalar_tensor),
    Seam(f"{_PASSES}:I64toI32.call", preceded_by(integer_forms.lower_integer_forms)),
    Seam(f"{_PASSES}:I64toI32.call_submodule", i64_to_i32.narrowing_top_graph_only),
    Seam(f"{_PASSES}:I64toI32._cast_constant_to_int32", i64_to_i32.narrowing_inputs),
    Seam(f"{_PASSES}:I64toI32._cast_op_args_to_i64", following_their_scatter),
    Seam(f"{_PASSES}:I64toI32._record_original_output_dtype", i64_to_i32.recording_tensors_only),
    Seam(f"{_PASSES}:LayoutTransform.layout_agnostic_ops", choose_layouts.without_order_blind),
    Seam(f"{_PASSES}:LayoutTransform.layout_type", spared_nodes.with_every_rank),
    Seam(f"{_PASSES}:RecomposeHadamard._is_hadamard_transform", fusion_checks.checking_hadamard),
    Seam(f"{_PASSES}:RecomposePadMaxPool2d.__init__", recompose_pad_maxpool2d.taking_compiler_specs),
    Seam(f"{_PASSES}:RecomposePadMaxPool2d.call", running(recompose_pad_maxpool2d.for_stock_pass)),
    Seam(f"{_PASSES}:RecomposePixelUnshuffle.call", running(fusion_checks.sound_pixel_unshuffle)),
    Seam(f"{_PASSES}:RecomposeRmsNorm.__init__", fusion_checks.taking_edge_program),
    Seam(f"{_PASSES}:RecomposeRmsNorm.call", running(fusion_checks.sound_rms_norm)),
    Seam(f"{_PASSES}:RemoveRedundancy.call", preceded_by(detach_full_like, keep_conversions)),
    # Builders
    *(EntrySeam(_BUILDERS, becomes(ScatterElements), op) for op in ScatterElements.target),
    EntrySeam(_BUILDERS, op_copy.declaring_outputs, "aten.copy.default"),
    EntrySeam(_BUILDERS, op_floor_divide.exact_on_integers, "aten.floor_divide.default"),
    EntrySeam(_BUILDERS, op_grid_sample.taking_plain_grid, "aten.grid_sampler_2d.default"),
    EntrySeam(_BUILDERS, op_grid_sample.taking_plain_grid, "aten.grid_sampler_3d.default"),
    EntrySeam(_BUILDERS, op_index.refusing_several_indices, "aten.index.Tensor"),
    EntrySeam(_BUILDERS, op_index_put.keeping_data_encoding, "aten.index_put.default"),
    EntrySeam(_BUILDERS, op_log.in_float_on_small_ranges, "aten.log.default"),
    EntrySeam(_BUILDERS, op_mul.generic_on_integers, "aten.mul.Tensor"),
    EntrySeam(_BUILDERS, op_resize.in_float_at_even_factors, "aten.upsample_bicubic2d.vec"),
    *(EntrySeam(_BUILDERS, op_to.quantizing_integers, op) for op in _CASTS),
    *(EntrySeam(_BUILDERS, op_to.truncating_quantized_values, op) for op in _CASTS),
    EntrySeam(_BUILDERS, op_transpose.eliding_identities, "aten.permute_copy.default"),
    Seam(f"{_VISITOR}.define_tensor", static_tensors.in_memory_order),
    Seam(f"{_VISITOR}.get_quant_tensor_value", encoding.saturating),
    # Compiling
    Seam(f"{_QNN}.qnn_preprocess:_check_io_binding", unread_inputs.reading_every_input),
    Seam(f"{_BACKEND}._build_op_wrappers", unread_inputs.with_readers),
    Seam(f"{_BACKEND}._build_op_wrappers", choose_layouts.noting_tensor_dump),
    Seam(f"{_BACKEND}.preprocess_multimethod", compile_failures.partition_by_partition),
]
