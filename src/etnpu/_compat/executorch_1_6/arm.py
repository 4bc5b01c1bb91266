"""Every attribute of ExecuTorch's Arm backend that `etnpu.install()` changes."""

from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

from etnpu._compat.seam import EntrySeam, Seam, becomes
from etnpu.backends.arm._passes.copy_forwarded_inputs import copy_forwarded_inputs
from etnpu.backends.arm._passes.int64_range import check_range, marking_wide_constants, rejecting_wide_constants
from etnpu.backends.arm._passes.layout_pipeline import only_where_sound, with_global_layout
from etnpu.backends.arm._passes.unfuse_activations import unfuse_activations
from etnpu.backends.arm.tosa.partitioner import tag_module
from etnpu.backends.arm.tosa.prepare import preparing_first
from etnpu.backends.transforms.pass_hooks import preceded_by

_FUSION = "executorch.backends.transforms.fuse_identical_input_transforms_pass:FuseIdenticalInputTransformsPass"
_INT64_CHECK = "executorch.backends.arm.operator_support.tosa_supported_operators:CheckInt64InputsAndOutputs"

SEAMS: list[Seam] = [
    Seam("executorch.exir:EdgeProgramManager.to_backend", preparing_first),
    Seam("executorch.backends.arm.tosa.partitioner:TOSAPartitioner._tag_module", becomes(tag_module)),
    EntrySeam("etnpu.exir.program.lowering:BUILDS_OWN_RUNTIME", becomes(True), TOSAPartitioner),
    # For a graph that reaches the backend without an `EdgeProgramManager`:
    Seam("executorch.backends.arm._passes:FuseQuantizedActivationPass.call", preceded_by(unfuse_activations)),
    Seam("executorch.backends.arm._passes:EnsureUniqueOutputNodesPass.call", preceded_by(copy_forwarded_inputs)),
    Seam("executorch.backends.arm._passes.arm_pass_manager:ArmPassManager._transform", with_global_layout),
    Seam(f"{_FUSION}._sink_identical_input_transforms", only_where_sound),
    Seam("executorch.backends.arm._passes:CastInt64BuffersToInt32Pass._assert_within_int32", becomes(check_range)),
    Seam("executorch.exir.backend.backend_api:get_fake_program", marking_wide_constants),
    Seam(f"{_INT64_CHECK}._check_int64_input_nodes", rejecting_wide_constants),
]
