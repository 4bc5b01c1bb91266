from etnpu.backends.qualcomm._passes.pass_list import Edit
from etnpu.backends.qualcomm.speed import QNN_SPEEDUPS
from etnpu.exir.seam import EntryPointSeam, Seam
from etnpu.exir.speed.scope import sped_up

_PASS_MANAGER = "executorch.backends.qualcomm._passes.qnn_pass_manager:QnnPassManager"

ANNOTATION: list[Edit] = []
EXPORT: list[Edit] = []
PREPROCESS: list[Edit] = []
BUILDERS: list[type] = []
SEAMS: list[Seam] = [
    Seam(f"{_PASS_MANAGER}.transform_for_annotation_pipeline", sped_up(QNN_SPEEDUPS)),
    Seam(f"{_PASS_MANAGER}.transform_for_export_pipeline", sped_up(QNN_SPEEDUPS)),
    Seam(f"{_PASS_MANAGER}.transform_for_to_edge_pipeline", sped_up(QNN_SPEEDUPS)),
    EntryPointSeam("executorch.exir.program._program:to_edge_transform_and_lower", sped_up(QNN_SPEEDUPS)),
    Seam("torchao.quantization.pt2e.quantize_pt2e:prepare", sped_up(QNN_SPEEDUPS)),
]
