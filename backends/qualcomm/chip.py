"""How `etnpu.lower` quantizes and partitions for a Qualcomm SoC's HTP."""

from __future__ import annotations

from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.utils import utils as qnn
from torchao.quantization.pt2e import MinMaxObserver

from etnpu.exir.backend.backend import Chip


class QualcommChip(Chip):
    shares_weights = True

    def __init__(self, name: str) -> None:
        self.name, self._soc = name, qnn.get_soc_to_chipset_map()[name]
        self.float_type = "fp16"  # Only the compiler knows the SoCs that lack it.
        self.schemes = ("8a8w", "16a8w", "16a4w", "16a16w")

    def quantizer(self, scheme: str) -> QnnQuantizer:
        quantizer = QnnQuantizer(soc_model=self._soc)
        # The default observer is a moving average, in which the first sample outweighs the next fifty.
        quantizer.set_default_quant_config(
            QuantDtype[f"use_{scheme}"], is_conv_per_channel=True, act_observer=MinMaxObserver
        )
        return quantizer

    def partitioner(
        self, *, quantized: bool, skipped_nodes: set[str], skipped_ops: set[str], share_weights: bool = False
    ) -> QnnPartitioner:
        options = qnn.generate_htp_compiler_spec(use_fp16=not quantized, use_weight_sharing=share_weights)
        specs = qnn.generate_qnn_executorch_compiler_spec(self._soc, options)
        return QnnPartitioner(specs, skipped_nodes, skipped_ops)
