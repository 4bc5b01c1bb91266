"""The private names of ExecuTorch's Qualcomm backend."""

from executorch.backends.qualcomm import _passes as stock
from executorch.backends.qualcomm._passes import FuseConsecutiveTranspose, ResolveDebugHandle
from executorch.backends.qualcomm._passes.qnn_pass_manager import QnnPassManager, get_qnn_pass_manager_cls
from executorch.backends.qualcomm.builders.custom_ops import _hadamard_matrix as hadamard_matrix
from executorch.backends.qualcomm.builders.node_visitor_manager import _node_visitor_dict as BUILDERS
from executorch.backends.qualcomm.partition.utils import (
    _unsupported_dtypes_are_quantized as unsupported_dtypes_are_quantized,
)
from executorch.backends.qualcomm.quantizer.annotators.htp_rules import _RULES as HTP_ANNOTATORS
from executorch.backends.qualcomm.quantizer.rules import (
    _is_annotated as is_annotated,
    _is_float_tensor as is_annotatable_float,
)
from executorch.backends.qualcomm.serialization.qc_schema import _soc_info_table as SOC_INFO
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import _current_qnn_managers as CURRENT_MANAGERS

from etnpu._compat.private.access import getter, method, setter

without_orphaned_dequantizes = method("_drop_orphaned_parameter_dequants")
set_replace_infinities = setter("_replace_inf")
set_annotators = setter("_rules_map")
set_quant_config = setter("_get_quant_config")
trains_by_default = getter("_default_is_qat")
replace_infinities = method("_replace_inf")
annotators_of = getter("_rules_map")
strategies_of = getter("_strategies")
quant_config = method("_get_quant_config")
set_strategy_matches = setter("_matches")
pending_annotations = getter("_pending_annotate_nodes")
default_strategy = getter("_default_strategy")
submodule_config = method("_get_submodule_qconfig")
strategy_matches = method("_matches")
