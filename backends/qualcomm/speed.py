"""The speed-ups that only Qualcomm's backend needs."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch
from torch.export import ExportedProgram

from etnpu._compat.seam import Seam, applied
from etnpu.exir.speed.attribute_names import resumed_name_search
from etnpu.exir.speed.scope import Speedups
from etnpu.exir.speed.speedups import SPEEDUPS

_QNN = "executorch.backends.qualcomm"
_NAMING_PASSES = ("lift_constant_scalar_operands", "canonicalize_conv", "convert_linear_to_conv2d")


def copy_sharing_weights(program: ExportedProgram) -> ExportedProgram:
    """A copy for QNN's passes and builders, which replace a weight that they change and never write into it."""
    tensors = (*program.state_dict.values(), *program.constants.values())
    return copy.deepcopy(program, {id(tensor): tensor for tensor in tensors if isinstance(tensor, torch.Tensor)})


def shared_weights() -> contextlib.AbstractContextManager[None]:
    def copy_for_preprocess(_backend: type, edge_program: ExportedProgram, compile_specs: Any) -> ExportedProgram:
        return copy_sharing_weights(edge_program)

    hook = f"{_QNN}.qnn_preprocess:QnnBackend.copy_exported_program_for_preprocess"
    return applied([Seam(hook, lambda _stock: copy_for_preprocess)])


def resumed_names() -> contextlib.AbstractContextManager[None]:
    return resumed_name_search(["torch.ao.quantization.fx.prepare", *(f"{_QNN}._passes.{p}" for p in _NAMING_PASSES)])


QNN_SPEEDUPS: Speedups = {**SPEEDUPS, "shared_weights": shared_weights, "resumed_names": resumed_names}
