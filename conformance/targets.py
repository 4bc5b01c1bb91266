"""Lowers and runs a model through ExecuTorch's own entry points, as a user of `etnpu.install()` does."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import executorch.kernels.quantized  # noqa: F401  (registers the CPU Q/DQ kernels)
import torch
from executorch import exir
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils as qnn
from executorch.runtime import Runtime
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from conformance.modes import Mode
from etnpu.backends.transforms.cpu.mend import mend_cpu_ops
from etnpu.exir.options import Options
from etnpu.exir.passes.repair import repair
from etnpu.exir.state.placement import keep_out_of_delegates

Call = tuple[torch.Tensor, ...]
Outputs = list[list[torch.Tensor]]
_M_PERTURB = -6  # Has malloc fill fresh memory, so that state that nothing initializes does not pass as zeros.


def fresh(call: Call) -> Call:
    return tuple(x.clone() for x in call)


def _quantized(module: torch.nn.Module, quantizer: Any, calls: Sequence[Call]) -> torch.nn.Module:
    module = torch.export.export(module, fresh(calls[0])).module(check_guards=False)
    first_values = {name: buffer.clone() for name, buffer in module.named_buffers()}
    module = prepare_pt2e(module, quantizer)
    for call in calls:
        module(*fresh(call))
    for name, buffer in module.named_buffers():
        if name in first_values:
            buffer.copy_(first_values[name])
    return convert_pt2e(module)


def _run_pte(edge: exir.EdgeProgramManager, calls: Sequence[Call]) -> Outputs:
    pte = edge.to_executorch().buffer
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_PERTURB, int(len(calls) > 2))
    program = Runtime.get().load_program(pte)
    method = program.load_method("forward")
    mallopt(_M_PERTURB, 0)
    return [[y.clone() for y in method.execute(fresh(call))] for call in calls]


@dataclass(frozen=True)
class Htp:
    """Qualcomm's compiler and emulator."""

    soc: QcomChipset
    modes = ("fp16", "16a8w", "8a8w", "int64", "bool")
    run = staticmethod(_run_pte)

    def lower(self, module: torch.nn.Module, calls: Sequence[Call], mode: Mode) -> exir.EdgeProgramManager:
        if mode.is_quantized:
            quantizer = QnnQuantizer(soc_model=self.soc)
            # The default observer averages the ranges of several calls, and so clips some.
            observer = {"act_observer": MinMaxObserver} if len(calls) > 1 else {}
            quantizer.set_default_quant_config(QuantDtype[f"use_{mode.name}"], is_conv_per_channel=True, **observer)
            module = _quantized(module, quantizer, calls)
        options = qnn.generate_htp_compiler_spec(use_fp16=not mode.is_quantized)
        specs = qnn.generate_qnn_executorch_compiler_spec(self.soc, options)
        return qnn.to_edge_transform_and_lower_to_qnn(torch.export.export(module, fresh(calls[0])), None, specs)


class Tosa:
    """The TOSA reference model: the INT profile for 8a8w, and else the FP profile. CPU ops run in PyTorch."""

    modes: ClassVar[tuple[str, ...]] = ("fp32", "8a8w", "int64", "int32", "bool")

    def lower(self, module: torch.nn.Module, calls: Sequence[Call], mode: Mode) -> exir.EdgeProgramManager:
        from etnpu.backends.arm.tests import harness as arm

        if mode.is_quantized:
            quantizer = arm.TOSAQuantizer(arm.spec("tosa-int")).set_global(arm.get_symmetric_quantization_config())
            module = _quantized(module, quantizer, calls)
        program = torch.export.export(module, fresh(calls[0]))
        return arm.lower_program(program, "tosa-int" if mode.is_quantized else "tosa-fp")

    def run(self, edge: exir.EdgeProgramManager, calls: Sequence[Call]) -> Outputs:
        from etnpu.backends.arm.tests import harness as arm

        return arm.run(edge, *calls)


@dataclass(frozen=True)
class Ethos(Tosa):
    """Vela compiles each delegate, and the reference model runs the TOSA that Vela got."""

    npu: str
    modes = ("8a8w", "16a8w")

    def lower(self, module: torch.nn.Module, calls: Sequence[Call], mode: Mode) -> exir.EdgeProgramManager:
        from etnpu.backends.arm.chip import ArmChip
        from etnpu.backends.arm.tests import harness as arm

        module = _quantized(module, ArmChip(arm.ETHOS_TARGETS[self.npu]).quantizer(mode.name), calls)
        return arm.lower_program(torch.export.export(module, fresh(calls[0])), self.npu)


class Cpu:
    """ExecuTorch's runtime alone, which gets whatever a backend leaves."""

    modes = ("fp32", "int64", "int32", "bool")
    run = staticmethod(_run_pte)

    def lower(self, module: torch.nn.Module, calls: Sequence[Call], mode: Mode) -> exir.EdgeProgramManager:
        config = exir.EdgeCompileConfig(_check_ir_validity=False)
        edge = exir.to_edge(torch.export.export(module, fresh(calls[0])), compile_config=config)
        repair(edge.exported_program(), (), config)
        mend_cpu_ops(edge.exported_program(), Options())
        keep_out_of_delegates(edge.exported_program())  # State then starts as it does beside a delegate.
        return edge


Target = Htp | Tosa | Cpu
TARGETS: dict[str, Target] = {
    "TOSA": Tosa(),
    "U55": Ethos("u55"),
    "U85": Ethos("u85"),
    "CPU": Cpu(),
    **{soc.name: Htp(soc) for soc in QcomChipset if soc != QcomChipset.UNKNOWN_SM},
}
