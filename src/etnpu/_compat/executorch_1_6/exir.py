"""Every attribute of exir and torchao that `etnpu.install()` changes. Each entry point has one wrapper."""

from functools import partial

import torch

from etnpu._backends import backend_of
from etnpu._compat.seam import EntryPointSeam, EntrySeam, Seam, becomes
from etnpu.backends.qualcomm.speed import QNN_SPEEDUPS
from etnpu.backends.transforms.precision.batch_norms import only_where_sound
from etnpu.backends.transforms.precision.biases import with_room_for_biases
from etnpu.backends.transforms.precision.mask_annotation import with_arms_masks
from etnpu.exir.program import data_dependent, entry_points, partitioner_chain, weights
from etnpu.exir.speed.scope import sped_up
from etnpu.exir.speed.speedups import SPEEDUPS
from etnpu.exir.state.first_values import without_writes_to_state
from etnpu.exir.state.serialization import with_state

_PROGRAM = "executorch.exir.program._program"
_FAKES = "torch._subclasses.fake_impls:op_implementations_dict"
_PT2E = "torchao.quantization.pt2e.quantize_pt2e"

SEAMS: list[Seam] = [
    EntryPointSeam(f"{_PROGRAM}:to_edge", sped_up(SPEEDUPS)),
    EntryPointSeam(f"{_PROGRAM}:to_edge_transform_and_lower", partial(entry_points.lowering, backend_of)),
    EntryPointSeam(f"{_PROGRAM}:EdgeProgramManager.transform", sped_up(SPEEDUPS)),
    EntryPointSeam(f"{_PROGRAM}:EdgeProgramManager.to_backend", partial(entry_points.partitioning, backend_of)),
    EntryPointSeam(f"{_PROGRAM}:EdgeProgramManager.to_executorch", lambda stock: sped_up(SPEEDUPS)(with_state(stock))),
    Seam(f"{_PROGRAM}:_sanity_check_graph_for_non_decomp_ops", entry_points.unless_repaired),
    Seam(f"{_PROGRAM}:_gen_edge_manager_for_partitioners", partial(partitioner_chain.first_decides, backend_of)),
    Seam(f"{_PROGRAM}:lift_constant_tensor_pass", becomes(weights.lift_constants)),
    Seam("executorch.exir.tensor:dim_order_from_stride", data_dependent.for_a_typical_size),
    EntrySeam(_FAKES, becomes(data_dependent.fake_slice_copy), torch.ops.aten.slice_copy.Tensor),
    Seam(f"{_PT2E}:_fuse_conv_bn_", only_where_sound),
    Seam(f"{_PT2E}:_fuse_linear_bn_", only_where_sound),
    Seam(f"{_PT2E}:prepare", lambda stock: sped_up(QNN_SPEEDUPS)(with_arms_masks(stock))),
    Seam(f"{_PT2E}:_convert_to_reference_decomposed_fx", with_room_for_biases),
    Seam("torchao.quantization.pt2e.constant_fold:ConstantFolder._deduce_value", without_writes_to_state),
]
