from etnpu.backends.arm._passes.int64_range import check_range, marking_wide_constants, rejecting_wide_constants
from etnpu.backends.arm._passes.layout_pipeline import only_where_sound, with_global_layout
from etnpu.exir.seam import Seam, becomes

_FUSION = "executorch.backends.transforms.fuse_identical_input_transforms_pass:FuseIdenticalInputTransformsPass"
_INT64_CHECK = "executorch.backends.arm.operator_support.tosa_supported_operators:CheckInt64InputsAndOutputs"

PASS_SEAMS: list[Seam] = [
    Seam("executorch.backends.arm._passes.arm_pass_manager:ArmPassManager._transform", with_global_layout),
    Seam(f"{_FUSION}._sink_identical_input_transforms", only_where_sound),
    Seam("executorch.backends.arm._passes:CastInt64BuffersToInt32Pass._assert_within_int32", becomes(check_range)),
    Seam("executorch.exir.backend.backend_api:get_fake_program", marking_wide_constants),
    Seam(f"{_INT64_CHECK}._check_int64_input_nodes", rejecting_wide_constants),
]
