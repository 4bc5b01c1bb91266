"""Runs a TOSA, Ethos-U or VGF delegate on the TOSA reference model."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping, Sequence

import numpy as np
import torch
import tosa_reference_model
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from etnpu.backends.arm.tosa.compile_failures import to_tosa
from etnpu.exir.backend.runtime import RunError

_STAND_INS: MutableMapping[LoweredBackendModule, bytes] = weakref.WeakKeyDictionary()


def run_delegate(delegate: LoweredBackendModule, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """An Ethos-U or VGF binary runs only on its hardware, so the TOSA that it was compiled from stands in."""
    if delegate.backend_id == "TOSABackend":
        return _run(delegate.processed_bytes, delegate.original_module, inputs)
    if delegate not in _STAND_INS:
        _STAND_INS[delegate] = to_tosa(delegate.original_module, delegate.backend_id, delegate.compile_specs)
    return _run(_STAND_INS[delegate], delegate.original_module, inputs)


def run_as(
    delegate: LoweredBackendModule, program: ExportedProgram, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Lowers `program` to TOSA with the options of `delegate`, and runs it."""
    return _run(to_tosa(program, delegate.backend_id, delegate.compile_specs), program, inputs)


def _run(flatbuffer: bytes, program: ExportedProgram, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    names = set(program.graph_signature.user_inputs)
    slots = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    arrays = [_to_array(tensor, slot) for tensor, slot in zip(inputs, slots, strict=True)]
    results, status = tosa_reference_model.run(flatbuffer, arrays, initialize_variable_tensor_from_numpy=True)
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise RunError(f"The TOSA reference model could not run a delegate: {status.name}.")
    outputs = program.graph.output_node().args[0]
    return [_to_tensor(array, node.meta["val"]) for array, node in zip(results, outputs, strict=True)]


def _to_array(tensor: torch.Tensor, slot: torch.Tensor) -> np.ndarray:
    """TOSA sees a tensor's memory, in the order in which it was exported."""
    stored = tensor.detach().permute(slot.dim_order()).contiguous()
    return (stored.view(torch.uint16) if stored.dtype == torch.bfloat16 else stored).numpy()


def _to_tensor(array: np.ndarray, slot: torch.Tensor) -> torch.Tensor:
    order = slot.dim_order()
    stored = torch.from_numpy(array.view(np.uint16)).view(slot.dtype) if slot.dtype == torch.bfloat16 else None
    stored = torch.from_numpy(array) if stored is None else stored
    return stored.reshape([slot.shape[dim] for dim in order]).permute([order.index(dim) for dim in sorted(order)])
