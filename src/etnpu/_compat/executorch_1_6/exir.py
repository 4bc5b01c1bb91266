"""Every attribute of exir that `etnpu.install()` changes."""

from etnpu._compat.seam import EntryPointSeam, Seam, becomes
from etnpu.exir.program import lowering, weights
from etnpu.exir.speed.scope import sped_up
from etnpu.exir.speed.speedups import SPEEDUPS

_PROGRAM = "executorch.exir.program._program"
_ENTRY_POINTS = (
    "to_edge",
    "to_edge_transform_and_lower",
    "EdgeProgramManager.transform",
    "EdgeProgramManager.to_backend",
    "EdgeProgramManager.to_executorch",
)

SEAMS: list[Seam] = [
    *(EntryPointSeam(f"{_PROGRAM}:{name}", sped_up(SPEEDUPS)) for name in _ENTRY_POINTS),
    EntryPointSeam(f"{_PROGRAM}:to_edge_transform_and_lower", lowering.with_repair),
    Seam(f"{_PROGRAM}:_sanity_check_graph_for_non_decomp_ops", lowering.leave_to_repair),
    Seam(f"{_PROGRAM}:_gen_edge_manager_for_partitioners", lowering.first_partitioner_decides),
    Seam(f"{_PROGRAM}:lift_constant_tensor_pass", becomes(weights.lift_constants)),
]
