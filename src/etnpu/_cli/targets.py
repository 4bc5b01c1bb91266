"""Finds the target that --soc names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from etnpu._arm import require_arm
from etnpu._cli.errors import CommandError

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager
    from torch.export import ExportedProgram

    from etnpu._cli.skips import Skips

_ARM_TOOLS = {"ethos": ("ethosu",), "tosa": ()}  # by the start of a target's name


class Target(Protocol):
    name: str
    float_type: str | None  # None where the target has only integers.
    schemes: tuple[str, ...]

    def quantizer(self, scheme: str) -> Any: ...

    def lower(self, program: ExportedProgram, quantized: bool, skips: Skips) -> EdgeProgramManager: ...


def check_tools(soc: str) -> None:
    """Does not load torch, so the answer comes at once."""
    for family, modules in _ARM_TOOLS.items():
        if soc.strip().lower().startswith(family):
            try:
                require_arm(*modules)
            except ModuleNotFoundError as error:
                raise CommandError(str(error)) from None


def find_target(soc: str) -> Target:
    name = soc.strip().lower()
    if name.startswith(tuple(_ARM_TOOLS)):
        from etnpu._cli.arm_target import ArmTarget

        return ArmTarget(name, soc)
    from etnpu._cli.qualcomm_target import QualcommTarget

    return QualcommTarget(name, soc)
