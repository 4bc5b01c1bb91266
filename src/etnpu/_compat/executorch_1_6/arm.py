"""Every attribute that etnpu changes for ExecuTorch's Arm backend, once that is imported."""

from etnpu._compat.seam import Seam, becomes
from etnpu.backends.arm._passes.annotation import before_annotation, leaving_doubles
from etnpu.backends.arm._passes.layout_pipeline import only_where_sound
from etnpu.backends.arm._passes.ops import RULES as RULES
from etnpu.backends.arm._passes.ops.int64_range import marking_wide_constants
from etnpu.backends.arm._passes.pipeline import with_our_passes
from etnpu.backends.arm.tosa.partitioner import tag_module
from etnpu.backends.arm.vela import keeping_figures, within_budget

_FUSION = "executorch.backends.transforms.fuse_identical_input_transforms_pass:FuseIdenticalInputTransformsPass"
_ETHOS = "executorch.backends.arm.ethosu.backend:EthosUBackend"
_MANAGER = "executorch.backends.arm._passes.arm_pass_manager:ArmPassManager"

SEAMS: list[Seam] = [
    Seam("executorch.backends.arm.tosa.partitioner:TOSAPartitioner._tag_module", becomes(tag_module)),
    Seam(f"{_MANAGER}.transform_for_annotation_pipeline", before_annotation),
    Seam("executorch.backends.arm.quantizer.arm_quantizer:TOSAQuantizer.annotate", leaving_doubles),
    Seam(f"{_MANAGER}._transform", with_our_passes),
    Seam(f"{_ETHOS}.preprocess", keeping_figures),
    Seam(f"{_ETHOS}._compile_tosa_flatbuffer", within_budget),
    Seam(f"{_FUSION}._sink_identical_input_transforms", only_where_sound),
    Seam("executorch.exir.backend.backend_api:get_fake_program", marking_wide_constants),
]
