"""Quantizes and lowers for an Ethos-U NPU or for plain TOSA, through ExecuTorch's own entry points."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping

from executorch import exir
from executorch.backends.arm import quantizer as arm_quantizer
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.operator_support import OperatorSupportBase

from etnpu._cli.errors import CommandError, suggestion
from etnpu._cli.skips import Skips
from etnpu.exir.backend.reasons import Cause, Reason, pin_to_cpu
from etnpu.exir.program.provenance import op_name, origins

_FLOAT_PROFILE = "TOSA-1.0+FP"
_INTEGER_PROFILE = "TOSA-1.0+INT"
_CONFIGS = {
    "8a8w": arm_quantizer.get_symmetric_quantization_config,
    "16a8w": arm_quantizer.get_symmetric_a16w8_quantization_config,
}


class ArmTarget:
    def __init__(self, name: str, as_given: str) -> None:
        names = {each.lower(): each for each in (*_ethos_names(), _INTEGER_PROFILE, _FLOAT_PROFILE)}
        name = name.replace("_", "-")
        if name not in names:
            known = names.values()
            raise CommandError(f"Unknown SoC '{as_given}'.{suggestion(name, known)} Arm's are {', '.join(known)}.")
        self.name = names[name]
        self._is_ethos = name.startswith("ethos")
        self._spec = EthosUCompileSpec(self.name) if self._is_ethos else TosaCompileSpec(self.name)
        self.float_type = "fp32" if self.name == _FLOAT_PROFILE else None
        self.schemes = () if self.float_type else tuple(_CONFIGS) if self._is_ethos else ("8a8w",)

    def quantizer(self, scheme: str) -> arm_quantizer.TOSAQuantizer:
        quantizer = (arm_quantizer.EthosUQuantizer if self._is_ethos else arm_quantizer.TOSAQuantizer)(self._spec)
        quantizer.set_global(_CONFIGS[scheme]())
        return quantizer

    def lower(self, program: ExportedProgram, quantized: bool, skips: Skips) -> exir.EdgeProgramManager:
        make = EthosUPartitioner if self._is_ethos else TOSAPartitioner
        partitioner = make(self._spec, additional_checks=[_NotSkipped(skips)])
        config = exir.EdgeCompileConfig(_check_ir_validity=False)
        return exir.to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config)


def _ethos_names() -> list[str]:
    if importlib.util.find_spec("ethosu") is None:
        return []
    from ethosu.vela.architecture_features import Accelerator

    return [accelerator.value for accelerator in Accelerator]


class _NotSkipped(OperatorSupportBase):
    """Arm's partitioners take checks in place of skip sets."""

    def __init__(self, skips: Skips) -> None:
        self.node_ids, self.ops = skips.node_ids, skips.ops

    def is_node_supported(self, submodules: Mapping, node: Node) -> bool:
        if node.name not in self.node_ids and self.ops.isdisjoint([op_name(node.target), *origins(node)]):
            return True
        pin_to_cpu(node, Reason(Cause.SKIPPED, "named by --skip-op or --skip-node"))
        return False
