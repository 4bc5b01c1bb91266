from etnpu.backends.arm._passes.layout_pipeline import only_where_sound, with_global_layout
from etnpu.exir.seam import Seam

_FUSION = "executorch.backends.transforms.fuse_identical_input_transforms_pass:FuseIdenticalInputTransformsPass"

PASS_SEAMS: list[Seam] = [
    Seam("executorch.backends.arm._passes.arm_pass_manager:ArmPassManager._transform", with_global_layout),
    Seam(f"{_FUSION}._sink_identical_input_transforms", only_where_sound),
]
