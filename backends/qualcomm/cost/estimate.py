"""Qualcomm's estimate of one run of a delegate. It is the compiler's simulation, and no measurement."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from executorch.backends.qualcomm.partition.utils import generate_qnn_executorch_option
from executorch.backends.qualcomm.qnn_preprocess import QnnBackend
from executorch.backends.qualcomm.serialization.qc_schema import HtpArch, QcomChipset, QnnExecuTorchBackendType
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option, option_to_flatbuffer
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import LoweredBackendModule, get_lowered_backend_modules
from torch.export import ExportedProgram

from etnpu._compat.private.exir import set_delegate_info
from etnpu._compat.private.qualcomm import SOC_INFO
from etnpu.backends.qualcomm.cost.blame import culprits, spillers
from etnpu.backends.qualcomm.cost.profile import Profile, listening
from etnpu.backends.qualcomm.utils.target import trial
from etnpu.exir.backend.estimate import Estimate, kept_estimate
from etnpu.exir.graph.copies import copy_without_weights

# The compiler has a performance model of these only. Of two that are equally near, the first is taken.
ESTIMATED_SOCS = tuple(QcomChipset[name] for name in ("SA8255", "QCS9100", "SA8797", "SAR2230P", "SA8540"))

_DDR_BYTES_A_CYCLE = 32

Preprocess = Callable[[dict[str, list[ExportedProgram]], dict[str, list[Any]]], dict[str, list[Any]]]


def estimated_cycles(program: ExportedProgram) -> int | None:
    """The sum over a lowered method's HTP delegates, or None if one has no estimate. CPU ops count nothing."""
    delegates = (each for each in get_lowered_backend_modules(program.graph_module) if each.backend_id == "QnnBackend")
    estimates = [estimate_delegate(delegate, blame=False) for delegate in delegates]
    return None if None in estimates else sum(estimate.cycles for estimate in estimates if estimate)


def estimate_delegate(delegate: LoweredBackendModule, *, blame: bool = True) -> Estimate | None:
    """The estimate that lowering kept, or else that of one more compile."""
    return kept_estimate(delegate) or _estimate(delegate.original_module, delegate.compile_specs, blame=blame)


def nearest_estimated_soc(soc: QcomChipset) -> QcomChipset:
    """By architecture, and then by on-chip memory. V68 lacks ops of all later ones, so it stands in for itself only."""
    wanted = SOC_INFO[soc].htp_info

    def distance(other: QcomChipset) -> tuple[Any, ...]:
        found = SOC_INFO[other].htp_info
        lacks_ops = (found.htp_arch == HtpArch.V68) != (wanted.htp_arch == HtpArch.V68)
        spills_more = found.vtcm_size_in_mb < wanted.vtcm_size_in_mb
        return other != soc, lacks_ops, abs(found.htp_arch - wanted.htp_arch), spills_more, found.vtcm_size_in_mb

    return min(ESTIMATED_SOCS, key=distance)


def with_estimates(compile_group: Preprocess) -> Preprocess:
    """Extends the compile of one partition of each method. Each result keeps its estimate."""

    def preprocess(programs: dict[str, list[ExportedProgram]], specs: dict[str, list[Any]]) -> dict[str, list[Any]]:
        originals = {method: copy_without_weights(program) for method, (program,) in programs.items()}
        with listening() as profiles:
            results = compile_group(programs, specs)
        # A compile for several SoCs has more graphs than methods.
        heard = dict(zip(programs, profiles)) if len(profiles) == len(programs) else {}
        for method, (result,) in results.items():
            set_delegate_info(result, _estimate(originals[method], specs[method][0], heard.get(method)))
        return results

    return preprocess


def _estimate(
    program: ExportedProgram, specs: list[Any], profile: Profile | None = None, *, blame: bool = True
) -> Estimate | None:
    given = flatbuffer_to_option(generate_qnn_executorch_option(specs))
    if given.target_options:
        first = given.target_options.targets[0]
        given = dataclasses.replace(
            given, soc_info=first.soc_info, backend_options=first.backend_options[0], target_options=None
        )
    if given.backend_options.backend_type != QnnExecuTorchBackendType.kHtpBackend:
        return None
    soc = QcomChipset(given.soc_info.soc_model)
    stand_in = nearest_estimated_soc(soc)
    wanted = dataclasses.replace(given, soc_info=SOC_INFO[stand_in], online_prepare=False, saver=False)
    trial_specs = [CompileSpec(specs[0].key, option_to_flatbuffer(wanted))]

    def compile_alone(part: ExportedProgram) -> Profile | None:
        with listening() as profiles:
            try:
                QnnBackend.preprocess_multimethod({"forward": [copy_without_weights(part)]}, {"forward": [trial_specs]})
            except RuntimeError:  # The stand-in refuses what the real SoC took, or a part does not compile alone.
                return None
        return profiles[-1] if profiles else None

    with trial(), QnnManagerContext({"forward": trial_specs}):
        profile = (profile if stand_in == soc else None) or compile_alone(program)
        if profile is None:
            return None
        blamed = culprits(program, profile, compile_alone) if blame else ()
    floor = (profile.ddr_bytes - profile.spilled_bytes) // _DDR_BYTES_A_CYCLE
    spilling = spillers(program, profile, SOC_INFO[stand_in].htp_info.vtcm_size_in_mb * 2**20)
    return Estimate(
        profile.cycles, profile.ddr_bytes, stand_in.name, soc.name, blamed, profile.spilled_bytes, floor, spilling
    )
