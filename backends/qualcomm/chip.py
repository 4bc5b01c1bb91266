"""How `etnpu.lower` quantizes and partitions for a Qualcomm SoC's HTP."""

from __future__ import annotations

from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
from executorch.backends.qualcomm.utils import utils as qnn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etnpu.backends.qualcomm.cost.estimate import estimated_cycles
from etnpu.backends.qualcomm.cost.formats import HTP_COSTS
from etnpu.backends.qualcomm.quantizer.planned import PlannedQuantizer, rewrite_blocks
from etnpu.backends.qualcomm.utils.target import Target, Trait
from etnpu.exir.backend.backend import Chip


class QualcommChip(Chip):
    costs = HTP_COSTS
    encodes_caches = True
    most_bytes = 2**32, None  # What a context holds. A model can have several.

    def __init__(self, name: str) -> None:
        self.name, self._soc = name, qnn.get_soc_to_chipset_map()[name]
        self.shares_weights = Trait.BEFORE_V73 not in Target(socs=(self._soc,)).traits
        self.mixes_in_floats = Trait.V68_OR_NO_FP16 not in Target(socs=(self._soc,)).traits
        self.float_type = "fp16"  # Only the compiler knows the SoCs that lack it.
        self.schemes = ("8a8w", "16a8w", "16a4w", "16a16w")

    def quantizer(self, scheme: str) -> QnnQuantizer:
        return PlannedQuantizer(self._soc, scheme)

    def rewrite_for_formats(self, module: GraphModule) -> None:
        rewrite_blocks(module)

    def estimated_cycles(self, program: ExportedProgram) -> int | None:
        return estimated_cycles(program)

    def partitioner(
        self, *, quantized: bool, skipped_nodes: set[str], skipped_ops: set[str], share_weights: bool = False
    ) -> QnnPartitioner:
        options = qnn.generate_htp_compiler_spec(use_fp16=not quantized, use_weight_sharing=share_weights)
        specs = qnn.generate_qnn_executorch_compiler_spec(self._soc, options)
        return QnnPartitioner(specs, skipped_nodes, skipped_ops)
