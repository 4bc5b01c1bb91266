"""The private names of ExecuTorch's Arm backend."""

from executorch.backends.arm import _passes as stock
from executorch.backends.arm._passes.fold_qdq_with_annotated_qparams_pass import FoldAndAnnotateQParamsPass
from executorch.backends.arm.quantizer.arm_quantizer_utils import _mark_node_as_quantized as mark_node_as_quantized
from executorch.backends.arm.tosa.partitioner import (
    _detag_incomplete_topk_chains as detag_split_topks,
    _detag_mixed_delegate_gather_boundaries as detag_split_gathers,
    _is_computation_free_partition as computes_nothing,
)

from etnpu._compat.private.access import method

tag_nested_module = method("_tag_module")
preserves_io_quantization = method("_preserve_io_quantization_enabled")
create_operator_support = method("_create_operator_support")
detag_boundary_nodes = method("_detag_boundary_nodes")
has_invalid_uint8 = method("_partition_has_invalid_uint8")
default_memory = method("_default_system_config_and_memory_mode")
spec_from_list = method("_from_list")
preprocess_to_tosa = method("_preprocess")
