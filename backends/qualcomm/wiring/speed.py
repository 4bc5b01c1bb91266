from etnpu.backends.qualcomm._passes.pass_list import Edit
from etnpu.exir.seam import Seam
from etnpu.exir.speed.scope import sped_up
from etnpu.exir.speed.wiring import SPEEDUPS

_PASS_MANAGER = "executorch.backends.qualcomm._passes.qnn_pass_manager:QnnPassManager"

ANNOTATION: list[Edit] = []
EXPORT: list[Edit] = []
PREPROCESS: list[Edit] = []
BUILDERS: list[type] = []
SEAMS: list[Seam] = [
    Seam(f"{_PASS_MANAGER}.transform_for_annotation_pipeline", sped_up(SPEEDUPS)),
    Seam(f"{_PASS_MANAGER}.transform_for_export_pipeline", sped_up(SPEEDUPS)),
    Seam(f"{_PASS_MANAGER}.transform_for_to_edge_pipeline", sped_up(SPEEDUPS)),
]
