"""Every attribute of ExecuTorch's Arm backend that `etnpu.install()` changes."""

from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

from etnpu.backends.arm._passes.copy_forwarded_inputs import copying_first
from etnpu.backends.arm._passes.unfuse_activations import unfusing_first
from etnpu.backends.arm._passes.wiring import PASS_SEAMS
from etnpu.backends.arm.tosa.partitioner import tag_module
from etnpu.backends.arm.tosa.prepare import preparing_first
from etnpu.exir.seam import EntrySeam, Seam, becomes

SEAMS: list[Seam] = [
    Seam("executorch.exir:EdgeProgramManager.to_backend", preparing_first),
    Seam("executorch.backends.arm.tosa.partitioner:TOSAPartitioner._tag_module", becomes(tag_module)),
    EntrySeam("etnpu.exir.lowering:BUILDS_OWN_RUNTIME", becomes(True), TOSAPartitioner),
    Seam("executorch.backends.arm._passes:FuseQuantizedActivationPass.call", unfusing_first),
    Seam("executorch.backends.arm._passes:EnsureUniqueOutputNodesPass.call", copying_first),
    *PASS_SEAMS,
]
