"""The private names of exir."""

from executorch.exir._program_utils import _get_updated_graph_signature as get_updated_graph_signature
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.dialects.edge._ops import EdgeOpOverload, EdgeOpOverloadPacket
from executorch.exir.lowered_backend_module import (
    _fixup_output_node as fix_output_node,
    _stable_topological_sort_in_place as sort_in_place,
    _unsafe_adjust_original_program as unsafe_adjust_original_program,
)
from executorch.exir.passes.constant_prop_pass import (
    _WRAPPER_HOPS as WRAPPER_HOPS,
    _hop_written_operands as hop_written_operands,
)
from executorch.exir.program._program import (
    _generate_edge_program as generate_edge_program,
    _transform as transform_program,
)
from executorch.exir.tracer import _default_decomposition_table as default_decomposition_table

from etnpu._compat.private.access import getter, setter

edge_to_aten = getter("_op")
programs_of = getter("_edge_programs")
set_programs = setter("_edge_programs")
checks_dialect = getter("_check_ir_validity")
set_original_program = setter("_original_exported_program")
skips_dim_order = getter("_skip_dim_order")
set_delegate_info = setter("_delegate_info_meta")
constant_methods_of = getter("_config_methods")
set_constant_methods = setter("_config_methods")
rejections_of = getter("_rejected_nodes")
delegate_info_of = getter("_delegate_info_meta")
set_compile_specs = setter("_compile_specs")
set_processed_bytes = setter("_processed_bytes")
set_named_data = setter("_named_data_store_output")
