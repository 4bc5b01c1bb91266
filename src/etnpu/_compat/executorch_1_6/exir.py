"""Every attribute of exir and torchao that `etnpu.install()` changes. Each entry point has one wrapper."""

from functools import partial

from etnpu._backends import backend_of
from etnpu._compat.seam import EntryPointSeam, Seam, becomes
from etnpu.backends.qualcomm.speed import QNN_SPEEDUPS
from etnpu.backends.transforms.precision.mask_annotation import with_arms_masks
from etnpu.exir.program import entry_points, partitioner_chain, weights
from etnpu.exir.speed.scope import sped_up
from etnpu.exir.speed.speedups import SPEEDUPS
from etnpu.exir.state.serialization import with_state

_PROGRAM = "executorch.exir.program._program"

SEAMS: list[Seam] = [
    EntryPointSeam(f"{_PROGRAM}:to_edge", sped_up(SPEEDUPS)),
    EntryPointSeam(f"{_PROGRAM}:to_edge_transform_and_lower", partial(entry_points.lowering, backend_of)),
    EntryPointSeam(f"{_PROGRAM}:EdgeProgramManager.transform", sped_up(SPEEDUPS)),
    EntryPointSeam(f"{_PROGRAM}:EdgeProgramManager.to_backend", partial(entry_points.partitioning, backend_of)),
    EntryPointSeam(f"{_PROGRAM}:EdgeProgramManager.to_executorch", lambda stock: sped_up(SPEEDUPS)(with_state(stock))),
    Seam(f"{_PROGRAM}:_sanity_check_graph_for_non_decomp_ops", entry_points.unless_repaired),
    Seam(f"{_PROGRAM}:_gen_edge_manager_for_partitioners", partial(partitioner_chain.first_decides, backend_of)),
    Seam(f"{_PROGRAM}:lift_constant_tensor_pass", becomes(weights.lift_constants)),
    Seam(
        "torchao.quantization.pt2e.quantize_pt2e:prepare", lambda stock: sped_up(QNN_SPEEDUPS)(with_arms_masks(stock))
    ),
]
