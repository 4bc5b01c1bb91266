"""Every attribute of ExecuTorch's Qualcomm backend that `etnpu.install()` changes."""

from typing import Any

import torch

from etnpu.backends.qualcomm import compile_failures, lowering, sdk
from etnpu.backends.qualcomm._passes import i64_to_i32, spared_nodes
from etnpu.backends.qualcomm._passes.decompose_min_max_dim import DecomposeMinMaxDim
from etnpu.backends.qualcomm._passes.decompose_unencodable_qdq import DecomposeUnencodableQdq
from etnpu.backends.qualcomm._passes.pass_list import edited, first
from etnpu.backends.qualcomm.partition import estimate, search
from etnpu.backends.qualcomm.wiring import layout, models, scatter, speed, strided
from etnpu.exir.seam import EntryPointSeam, EntrySeam, Seam, becomes
from etnpu.exir.weights import lift_constants

_QNN = "executorch.backends.qualcomm"
_EXIR = "executorch.exir.program._program"
_PARTITIONER = f"{_QNN}.partition.qnn_partitioner:QnnPartitioner"
_PASSES = f"{_QNN}._passes.qnn_pass_manager"
_HTP_PASSES = f"{_QNN}._passes.backends.htp.qnn_htp_pass_manager:QnnHtpPassManager"
_FEATURES: tuple[Any, ...] = (models, scatter, strided, layout, speed)

SEAMS: list[Seam] = [
    Seam(f"{_QNN}.utils.qnn_sdk_setup:_setup_qnn_sdk_locked", sdk.with_packaged_sdk),
    EntryPointSeam(f"{_EXIR}:to_edge_transform_and_lower", lowering.self_contained),
    Seam(f"{_EXIR}:EdgeProgramManager.to_backend", compile_failures.with_retries),
    Seam(f"{_EXIR}:EdgeProgramManager.to_backend", lowering.checking_skip_sets),
    Seam(f"{_QNN}.qnn_preprocess:QnnBackend.preprocess_multimethod", compile_failures.partition_by_partition),
    Seam(f"{_PARTITIONER}.generate_partitions", becomes(search.generate_partitions)),
    Seam(f"{_PARTITIONER}.ops_to_not_decompose", estimate.with_estimate),
    Seam(f"{_PASSES}:lift_constant_tensor_pass", becomes(lift_constants)),
    Seam(f"{_PASSES}:QnnPassManager._transform", lowering.reserving_names),
    Seam(f"{_PASSES}:QnnPassManager.transform_for_export_pipeline", lowering.marking_prepared),
    Seam(f"{_QNN}._passes:I64toI32._cast_constant_to_int32", i64_to_i32.narrowing_inputs),
    Seam(f"{_QNN}._passes:I64toI32.I64_OPS", lambda ops: {*ops, torch.ops.aten.scalar_tensor.default}),
    Seam(f"{_QNN}._passes:DecomposeMinMaxDim.call", becomes(lambda _, module: DecomposeMinMaxDim().call(module))),
    Seam(f"{_QNN}._passes:DecomposeCDist.call", spared_nodes.sparing(spared_nodes.other_distances)),
    Seam(f"{_QNN}._passes:DecomposePDist.call", spared_nodes.sparing(spared_nodes.other_distances)),
    Seam(f"{_QNN}._passes:DecomposePad.call", spared_nodes.sparing(spared_nodes.unbatched_3d_pads)),
    Seam(f"{_QNN}._passes:DecomposeLinalgVectorNorm.call", spared_nodes.sparing(spared_nodes.other_norms)),
    Seam(f"{_QNN}._passes:DecomposeColIm.call", spared_nodes.sparing(spared_nodes.partial_windows)),
    Seam(f"{_QNN}._passes:I64toI32._record_original_output_dtype", i64_to_i32.recording_tensors_only),
    Seam(f"{_QNN}._passes:CanonicalizeConv.call", spared_nodes.sparing(spared_nodes.computed_conv_weights)),
    Seam(
        f"{_QNN}._passes:LayoutTransform.layout_type",
        lambda known: {r: ("abcdefghijklmnop"[:r],) * 2 for r in range(17)} | known,
    ),
    Seam(f"{_QNN}._passes:I64toI32.call_submodule", i64_to_i32.narrowing_top_graph_only),
    Seam(f"{_HTP_PASSES}.get_annotation_passes", edited([*(e for f in _FEATURES for e in f.ANNOTATION)])),
    Seam(
        f"{_HTP_PASSES}.get_export_passes",
        edited([*(e for f in _FEATURES for e in f.EXPORT), first(DecomposeUnencodableQdq)]),
    ),
    Seam(f"{_HTP_PASSES}.get_preprocess_passes", edited([e for f in _FEATURES for e in f.PREPROCESS])),
    *(
        EntrySeam(f"{_QNN}.builders.node_visitor_manager:_node_visitor_dict", becomes(builder), target)
        for f in _FEATURES
        for builder in f.BUILDERS
        for target in builder.target
    ),
    *(seam for f in _FEATURES for seam in f.SEAMS),
]
