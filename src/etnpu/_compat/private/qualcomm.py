"""The private names of ExecuTorch's Qualcomm backend."""

from executorch.backends.qualcomm import _passes as stock
from executorch.backends.qualcomm._passes import FuseConsecutiveTranspose, ResolveDebugHandle
from executorch.backends.qualcomm._passes.qnn_pass_manager import QnnPassManager, get_qnn_pass_manager_cls
from executorch.backends.qualcomm.builders.custom_ops import _hadamard_matrix as hadamard_matrix
from executorch.backends.qualcomm.builders.node_visitor_manager import _node_visitor_dict as BUILDERS
from executorch.backends.qualcomm.quantizer.annotators.htp_rules import _RULES as HTP_ANNOTATORS
from executorch.backends.qualcomm.quantizer.rules import (
    _is_annotated as is_annotated,
    _is_float_tensor as is_annotatable_float,
)
from executorch.backends.qualcomm.serialization.qc_schema import _soc_info_table as SOC_INFO
