"""Every attribute of torchao that `etnpu.install()` changes."""

from etnpu._compat.seam import Seam
from etnpu.backends.qualcomm.utils.speed import QNN_SPEEDUPS
from etnpu.backends.transforms.precision.batch_norms import only_where_sound
from etnpu.backends.transforms.precision.biases import with_room_for_biases
from etnpu.backends.transforms.precision.mask_annotation import with_arms_masks
from etnpu.backends.transforms.precision.poles import noting_seen_operands
from etnpu.backends.transforms.ranges.observers import with_proven_ranges
from etnpu.exir.speed.scope import sped_up
from etnpu.exir.state.first_values import without_writes_to_state

_PT2E = "torchao.quantization.pt2e.quantize_pt2e"

SEAMS: list[Seam] = [
    Seam(f"{_PT2E}:_fuse_conv_bn_", only_where_sound),
    Seam(f"{_PT2E}:_fuse_linear_bn_", only_where_sound),
    Seam(f"{_PT2E}:prepare", lambda stock: sped_up(QNN_SPEEDUPS)(with_arms_masks(with_proven_ranges(stock)))),
    Seam(
        f"{_PT2E}:_convert_to_reference_decomposed_fx", lambda stock: noting_seen_operands(with_room_for_biases(stock))
    ),
    Seam("torchao.quantization.pt2e.constant_fold:ConstantFolder._deduce_value", without_writes_to_state),
]
