"""The private names of exir."""

from operator import attrgetter
from typing import Any

from executorch.exir._program_utils import _get_updated_graph_signature as get_updated_graph_signature
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.dialects.edge._ops import EdgeOpOverload, EdgeOpOverloadPacket
from executorch.exir.lowered_backend_module import _unsafe_adjust_original_program as unsafe_adjust_original_program
from executorch.exir.passes.constant_prop_pass import (
    _WRAPPER_HOPS as WRAPPER_HOPS,
    _hop_written_operands as hop_written_operands,
)
from executorch.exir.program._program import (
    _generate_edge_program as generate_edge_program,
    _transform as transform_program,
)
from executorch.exir.tracer import _default_decomposition_table as default_decomposition_table

edge_to_aten = attrgetter("_op")
programs_of = attrgetter("_edge_programs")


def set_programs(edge: Any, programs: dict[str, Any]) -> None:
    edge._edge_programs = programs
