"""Qualcomm's side of the `Backend` protocol."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.utils.constants import QCOM_QUANTIZED_IO
from executorch.backends.qualcomm.utils.utils import get_soc_to_chipset_map
from executorch.exir import EdgeProgramManager
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etnpu.backends.qualcomm import emulator, lowering
from etnpu.backends.qualcomm._passes.recompose_rms_norm import RecomposeRmsNorm
from etnpu.backends.qualcomm.chip import QualcommChip
from etnpu.backends.qualcomm.cost.estimate import estimate_delegate
from etnpu.backends.qualcomm.device import connected
from etnpu.backends.qualcomm.memory_order import make_boundaries_contiguous
from etnpu.backends.qualcomm.partition.skip_sets import check_skip_sets
from etnpu.backends.qualcomm.spill_fill import share_spill_fill
from etnpu.backends.qualcomm.utils import sdk
from etnpu.backends.qualcomm.utils.speed import QNN_SPEEDUPS
from etnpu.backends.qualcomm.utils.target import HTP, Target
from etnpu.backends.transforms.cpu.mend import mend_cpu_ops
from etnpu.backends.transforms.folding.fold_methods import with_folded_weights
from etnpu.exir.backend.backend import Backend, Chip, Memory
from etnpu.exir.backend.estimate import Estimate
from etnpu.exir.backend.lowering import Lower, Lowering
from etnpu.exir.backend.refusals import with_retries
from etnpu.exir.backend.runtime import Site, current_site
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.state.forms import converting_state


class QualcommBackend(Backend):
    speedups = QNN_SPEEDUPS
    builds_own_runtime = False
    computes_in_fp16 = True
    runner = "the HTP emulator"
    runs_in_pte = True

    @contextlib.contextmanager
    def lowering(self, call: Lowering, methods: Mapping[str, QnnPartitioner]) -> Iterator[Lowering]:
        call = with_folded_weights(
            call, [method for method, each in methods.items() if each.backend == HTP], Target().options
        )
        call = lowering.without_dialect_check(lowering.with_qnn_passes(call, methods))
        with lowering.compiler_session({method: each.compiler_specs_snapshot for method, each in methods.items()}):
            yield call

    def partitioning(self, to_backend: Lower, methods: Mapping[str, QnnPartitioner]) -> Lower:
        def checked(edge: EdgeProgramManager, partitioner: Any) -> EdgeProgramManager:
            check_skip_sets(edge, methods)
            for_htp = [method for method, each in methods.items() if each.backend == HTP]
            converts = Target().options.convert_state
            return with_retries(converting_state(to_backend, self, for_htp) if converts else to_backend)(
                edge, partitioner
            )

        return checked

    def own_ops(self) -> list[Any]:
        return [torch.ops.qnn_custom.hadamard_transform.default, torch.ops.qnn_custom.space_to_depth.default]

    def finish(self, program: ExportedProgram) -> None:
        make_boundaries_contiguous(program)
        mend_cpu_ops(program, Target().options)
        share_spill_fill(program, Target().options)

    def fuse_floats(self, module: GraphModule) -> None:
        RecomposeRmsNorm()(module)
        module.graph.eliminate_dead_code()

    def chip_names(self) -> list[str]:
        return sorted(get_soc_to_chipset_map())

    def chip(self, name: str, memory: Memory | None = None) -> Chip:
        return QualcommChip(name)

    def compiler_version(self) -> str:
        return sdk.version()

    def estimate(self, delegate: LoweredBackendModule) -> Estimate | None:
        sdk.ensure_sdk()  # Without `install()`, ExecuTorch would download an SDK.
        return estimate_delegate(delegate)

    def load_runner(self) -> None:
        sdk.ensure_sdk()

    def why_not_loadable(self, delegate: LoweredBackendModule) -> str | None:
        return emulator.why_not_loadable(delegate)

    def device(self, serial: str, build_folder: Path, sdk_root: Path | None, chip: str) -> AbstractContextManager[Site]:
        return connected(serial, build_folder, sdk_root, chip)

    def chip_of(self, delegate: LoweredBackendModule) -> str:
        return Target.of(delegate.compile_specs).socs[0].name

    def runs_in_a_fork(self) -> bool:
        return not emulator.is_running()

    def encoding(self, node: Node, reader: Node | None = None) -> Encoding | None:
        return emulator.folded_encoding(node, reader)

    def keep_codes(self, node: Node) -> None:
        node.meta = {**node.meta, QCOM_QUANTIZED_IO: True}

    def run_delegate(self, delegate: LoweredBackendModule, inputs: Sequence[Any]) -> list[Any]:
        return current_site().load(delegate.buffer()).run(delegate.original_module, inputs)

    def run_part(self, delegate: LoweredBackendModule, part: ExportedProgram, inputs: Sequence[Any]) -> list[Any]:
        return emulator.run_as(delegate, part, inputs)


BACKEND = QualcommBackend()
