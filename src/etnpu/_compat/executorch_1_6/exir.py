"""Every attribute of exir that `etnpu.install()` changes. Each entry point has one wrapper."""

from functools import partial

import torch

from etnpu._backends import backend_of
from etnpu._compat.seam import EntryPointSeam, EntrySeam, Seam, becomes
from etnpu.exir.entry import data_dependent, entry_points, partitioner_chain
from etnpu.exir.entry.shape_bounds import with_largest_sizes
from etnpu.exir.graph import stored as weights
from etnpu.exir.speed.scope import sped_up
from etnpu.exir.speed.speedups import SPEEDUPS
from etnpu.exir.state.serialization import with_state

_PROGRAM = "executorch.exir.program._program"
_FAKES = "torch._subclasses.fake_impls:op_implementations_dict"

SEAMS: list[Seam] = [
    EntryPointSeam(f"{_PROGRAM}:to_edge", sped_up(SPEEDUPS)),
    EntryPointSeam(f"{_PROGRAM}:to_edge_transform_and_lower", partial(entry_points.lowering, backend_of)),
    EntryPointSeam(f"{_PROGRAM}:EdgeProgramManager.transform", sped_up(SPEEDUPS)),
    EntryPointSeam(f"{_PROGRAM}:EdgeProgramManager.to_backend", partial(entry_points.partitioning, backend_of)),
    EntryPointSeam(
        f"{_PROGRAM}:EdgeProgramManager.to_executorch",
        lambda stock: sped_up(SPEEDUPS)(with_largest_sizes(with_state(stock))),
    ),
    Seam(f"{_PROGRAM}:_sanity_check_graph_for_non_decomp_ops", entry_points.unless_repaired),
    Seam(f"{_PROGRAM}:_gen_edge_manager_for_partitioners", partial(partitioner_chain.first_decides, backend_of)),
    Seam(f"{_PROGRAM}:lift_constant_tensor_pass", becomes(weights.lift_constants)),
    Seam("executorch.exir.tensor:dim_order_from_stride", data_dependent.for_a_typical_size),
    EntrySeam(_FAKES, becomes(data_dependent.fake_slice_copy), torch.ops.aten.slice_copy.Tensor),
]
