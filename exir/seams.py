"""Every attribute of exir that `etnpu.install()` changes."""

from etnpu.exir import lowering, weights
from etnpu.exir.seam import EntryPointSeam, Seam, becomes
from etnpu.exir.speed.wiring import SPEED_SEAMS

_PROGRAM = "executorch.exir.program._program"

SEAMS: list[Seam] = [
    *SPEED_SEAMS,
    EntryPointSeam(f"{_PROGRAM}:to_edge_transform_and_lower", lowering.with_repair),
    Seam(f"{_PROGRAM}:_sanity_check_graph_for_non_decomp_ops", lowering.leave_to_repair),
    Seam(f"{_PROGRAM}:_gen_edge_manager_for_partitioners", lowering.first_partitioner_decides),
    Seam(f"{_PROGRAM}:lift_constant_tensor_pass", becomes(weights.lift_constants)),
]
