"""Finds the backend of a partitioner, a delegate or a target, and imports only that one. Needs no torch itself."""

from __future__ import annotations

import importlib
import importlib.util
from dataclasses import dataclass
from typing import TYPE_CHECKING

from etnpu._errors import InputError

if TYPE_CHECKING:
    from etnpu.exir.backend.backend import Backend


@dataclass(frozen=True)
class _Entry:
    module: str
    partitioner: str
    delegates: tuple[str, ...]

    def load(self) -> Backend:
        return importlib.import_module(self.module).BACKEND


_QUALCOMM = _Entry(
    "etnpu.backends.qualcomm.backend",
    "executorch.backends.qualcomm.partition.qnn_partitioner.QnnPartitioner",
    ("QnnBackend",),
)
_ARM = _Entry(
    "etnpu.backends.arm.backend",
    "executorch.backends.arm.tosa.partitioner.TOSAPartitioner",
    ("TOSABackend", "EthosUBackend", "VgfBackend"),
)
_ARM_TOOLS = {"ethos": ("ethosu",), "tosa": ()}  # by the start of a target's name


def backend_of(partitioner: object) -> Backend | None:
    classes = {f"{kind.__module__}.{kind.__qualname__}" for kind in type(partitioner).__mro__}
    return next((entry.load() for entry in (_QUALCOMM, _ARM) if entry.partitioner in classes), None)


def backend_running(backend_id: str) -> Backend | None:
    """The backend of a delegate that is to be run on the desktop."""
    if backend_id in _ARM.delegates:
        _require_arm("tosa_reference_model")
    return backend_of_delegate(backend_id)


def backend_of_delegate(backend_id: str) -> Backend | None:
    return next((entry.load() for entry in (_QUALCOMM, _ARM) if backend_id in entry.delegates), None)


def backend_for(soc: str) -> Backend:
    return (_ARM if require_tools(soc) else _QUALCOMM).load()


def check_tools(soc: str) -> None:
    try:
        require_tools(soc)
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from None


def require_tools(soc: str) -> bool:
    """Whether the target is Arm's. Raises ModuleNotFoundError if its tools are absent."""
    for family, modules in _ARM_TOOLS.items():
        if soc.strip().lower().startswith(family):
            _require_arm(*modules)
            return True
    return False


def _require_arm(*modules: str) -> None:
    for module in ("tosa_serializer", *modules):
        if importlib.util.find_spec(module) is None:
            raise ModuleNotFoundError(
                f"Arm targets need Arm's tools, and {module} is not installed. Run `pip install 'etnpu[arm]'`.",
                name=module,
            )
