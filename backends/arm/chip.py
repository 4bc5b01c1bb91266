"""How `etnpu.lower` quantizes and partitions for an Ethos-U NPU or for plain TOSA."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping

import torch
from executorch.backends.arm import quantizer as arm_quantizer
from executorch.backends.arm.ethosu import EthosUPartitioner
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.operator_support import OperatorSupportBase

from etnpu.backends.arm.costs import ethos_costs
from etnpu.backends.arm.planned import SCHEMES, planned_quantizer
from etnpu.backends.arm.vela_config import ethos_spec
from etnpu.exir.backend.backend import Chip, Memory
from etnpu.exir.backend.estimate import kept_estimate
from etnpu.exir.backend.skip_sets import SkipSets
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.reasons import pin_to_cpu

_FLOAT_PROFILE = "TOSA-1.0+FP"
_INTEGER_PROFILE = "TOSA-1.0+INT"
_PROFILES = {_INTEGER_PROFILE: SCHEMES[:1], f"{_INTEGER_PROFILE}+int16": SCHEMES, _FLOAT_PROFILE: ()}
_ONLY_INT8_ON_U55 = Kind.MATMUL, torch.ops.aten.conv_transpose2d


def chip_names() -> list[str]:
    if importlib.util.find_spec("ethosu") is None:
        return list(_PROFILES)
    from ethosu.vela.architecture_features import Accelerator

    return [*(accelerator.value for accelerator in Accelerator), *_PROFILES]


class ArmChip(Chip):
    shares_weights = False
    most_bytes = 2**31, 2**31  # What a TOSA file holds.

    def __init__(self, name: str, memory: Memory | None = None) -> None:
        self.name, self._is_ethos = name, name.startswith("ethos")
        self._spec, self.memory = (
            ethos_spec(name, memory or Memory()) if self._is_ethos else (TosaCompileSpec(name), "")
        )
        self.float_type = "fp32" if name == _FLOAT_PROFILE else None
        self.costs = ethos_costs(name)
        self.schemes = _PROFILES.get(name, SCHEMES)

    def quantizer(self, scheme: str) -> arm_quantizer.TOSAQuantizer:
        quantizer = (arm_quantizer.EthosUQuantizer if self._is_ethos else arm_quantizer.TOSAQuantizer)(self._spec)
        return planned_quantizer(quantizer, scheme)

    def rewrite_for_formats(self, module: GraphModule) -> None:
        """None of its formats needs any."""

    def has(self, op: Op, scheme: str) -> bool:
        return scheme == SCHEMES[0] or not (self._spec.tosa_spec.is_U55_subset and op.is_(*_ONLY_INT8_ON_U55))

    def estimated_cycles(self, program: ExportedProgram) -> int | None:
        estimates = list(map(kept_estimate, get_lowered_backend_modules(program.graph_module)))
        return sum(each.cycles for each in estimates if each) if any(estimates) else None

    def partitioner(
        self, *, quantized: bool, skipped_nodes: set[str], skipped_ops: set[str], share_weights: bool = False
    ) -> TOSAPartitioner:
        make = EthosUPartitioner if self._is_ethos else TOSAPartitioner
        return make(self._spec, additional_checks=[_NotSkipped(SkipSets(skipped_nodes, skipped_ops))])


class _NotSkipped(OperatorSupportBase):
    """Arm's partitioners take checks in place of skip sets."""

    def __init__(self, skips: SkipSets) -> None:
        self.skips = skips

    def is_node_supported(self, submodules: Mapping, node: Node) -> bool:
        if reason := self.skips.reason(node):
            pin_to_cpu(node, reason)
        return reason is None
