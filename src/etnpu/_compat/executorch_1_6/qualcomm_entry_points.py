"""What the Qualcomm backend adds around exir's entry points."""

from etnpu._compat.seam import EntryPointSeam, Seam
from etnpu.backends.qualcomm import compile_failures, lowering
from etnpu.backends.qualcomm._passes import (
    fold_weights,
)
from etnpu.backends.qualcomm.partition import skip_sets
from etnpu.backends.qualcomm.speed import QNN_SPEEDUPS
from etnpu.exir.speed.scope import sped_up

_EXIR = "executorch.exir.program._program"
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
    EntryPointSeam(f"{_EXIR}:to_edge_transform_and_lower", lowering.self_contained),
    EntryPointSeam(f"{_EXIR}:to_edge_transform_and_lower", fold_weights.before_lowering),
    Seam(f"{_EXIR}:EdgeProgramManager.to_backend", compile_failures.with_retries),
    Seam(f"{_EXIR}:EdgeProgramManager.to_backend", skip_sets.checking_skip_sets),
    Seam(f"{_MANAGER}.transform_for_annotation_pipeline", sped_up(QNN_SPEEDUPS)),
    Seam(f"{_MANAGER}.transform_for_export_pipeline", sped_up(QNN_SPEEDUPS)),
    Seam(f"{_MANAGER}.transform_for_to_edge_pipeline", sped_up(QNN_SPEEDUPS)),
    EntryPointSeam(f"{_EXIR}:to_edge_transform_and_lower", sped_up(QNN_SPEEDUPS)),
    Seam("torchao.quantization.pt2e.quantize_pt2e:prepare", sped_up(QNN_SPEEDUPS)),
]
