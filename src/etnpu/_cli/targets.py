"""Finds the target that --soc names."""

from __future__ import annotations

from typing import Any, Protocol

from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram

from etnpu._arm import require_arm
from etnpu._cli.errors import CommandError
from etnpu._cli.skips import Skips


class Target(Protocol):
    name: str
    float_type: str | None  # None where the target has only integers.
    schemes: tuple[str, ...]

    def quantizer(self, scheme: str) -> Any: ...

    def lower(self, program: ExportedProgram, quantized: bool, skips: Skips) -> EdgeProgramManager: ...


def find_target(soc: str) -> Target:
    name = soc.strip().lower()
    if not name.startswith(("ethos", "tosa")):
        from etnpu._cli.qualcomm_target import QualcommTarget

        return QualcommTarget(name, soc)
    try:
        require_arm(*["ethosu"] * name.startswith("ethos"))
    except ModuleNotFoundError as error:
        raise CommandError(str(error)) from None
    from etnpu._cli.arm_target import ArmTarget

    return ArmTarget(name, soc)
