"""Quantizes and lowers for a Qualcomm SoC's HTP, through ExecuTorch's own entry points."""

from __future__ import annotations

from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.utils import utils as qnn
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torchao.quantization.pt2e import MinMaxObserver

from etnpu._cli.errors import CommandError, suggestion
from etnpu._cli.skips import Skips


class QualcommTarget:
    def __init__(self, name: str, as_given: str) -> None:
        socs = qnn.get_soc_to_chipset_map()
        self.name = name.upper()
        if self.name not in socs:
            raise CommandError(
                f"Unknown SoC '{as_given}'.{suggestion(name, socs)} Qualcomm's are {', '.join(sorted(socs))}. "
                "Arm's are named like ethos-u85-256 and TOSA-1.0+INT."
            )
        self._soc = socs[self.name]
        self.float_type: str | None = "fp16"  # Only the compiler knows the SoCs that lack it.
        self.schemes: tuple[str, ...] = ("8a8w", "16a8w", "16a4w", "16a16w")

    def quantizer(self, scheme: str) -> QnnQuantizer:
        quantizer = QnnQuantizer(soc_model=self._soc)
        # The default observer is a moving average, in which the first sample outweighs the next fifty.
        quantizer.set_default_quant_config(
            QuantDtype[f"use_{scheme}"], is_conv_per_channel=True, act_observer=MinMaxObserver
        )
        return quantizer

    def lower(self, program: ExportedProgram, quantized: bool, skips: Skips) -> EdgeProgramManager:
        options = qnn.generate_htp_compiler_spec(use_fp16=not quantized)
        specs = qnn.generate_qnn_executorch_compiler_spec(self._soc, options)
        # A buffer that a QNN delegate owns and writes to starts as uninitialized memory.
        return qnn.to_edge_transform_and_lower_to_qnn(
            program, None, specs, skip_node_id_set=skips.node_ids, skip_node_op_set=skips.ops, skip_mutable_buffer=True
        )
