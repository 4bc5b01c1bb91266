"""What it takes to run, recompile and simulate a QNN delegate on the desktop."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.backends.qualcomm.partition.utils import generate_qnn_executorch_option
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from executorch.backends.qualcomm.utils import constants
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu.backends.qualcomm.utils.sdk import ensure_sdk
from etnpu.exir.backend.runtime import current_site, laid_out
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.stored import user_inputs


def run_as(delegate: LoweredBackendModule, program: ExportedProgram, inputs: Sequence[Any]) -> list[Any]:
    """Compiles `program` with the options of `delegate`, and runs it."""
    ensure_sdk()
    with QnnManagerContext({"forward": delegate.compile_specs}):
        compiled = to_backend(delegate.backend_id, program, delegate.compile_specs)
    # QNN takes all memory as contiguous, whatever dim order the graph gives a tensor.
    pairs = zip(inputs, user_inputs(program), strict=True)
    outputs = (
        current_site().load(compiled.buffer()).run(program, [_labelled_as(x, slot.meta["val"]) for x, slot in pairs])
    )
    return [y.permute(y.dim_order()).reshape(y.shape) for y in outputs]


def _labelled_as(value: torch.Tensor, slot: torch.Tensor) -> torch.Tensor:
    """The memory of a contiguous copy, under the strides of `slot`'s dim order."""
    return value.contiguous().as_strided(value.shape, laid_out(value, slot).stride())


def folded_encoding(node: Node, reader: Node | None = None) -> Encoding | None:
    """The encoding that HTP gives to `node`, or converts it to for `reader`.

    QNN's edge passes delete the Q and DQ nodes of activations, and keep only these notes of them.
    """
    if reader is None:
        attributes = node.meta.get(constants.QCOM_QUANT_ATTRS)
    else:
        attributes = node.meta.get(constants.QCOM_REQUANTIZE, {}).get(reader.name)
    return Encoding.of_notes(attributes)  # Other encodings are of weights, whose DQ nodes stay in the graph.


def why_not_loadable(delegate: LoweredBackendModule) -> str | None:
    htp = flatbuffer_to_option(generate_qnn_executorch_option(delegate.compile_specs)).backend_options.htp_options
    if not (htp and htp.use_weight_sharing):
        return None
    return (
        "The HTP emulator cannot load a file with shared weights, which only a device can. To check the model, lower "
        "it with `share_weights=False`, or with `use_weight_sharing=False` in the compile specs."
    )


def is_running() -> bool:
    """Whether a method is loaded. The emulator then has threads, for which a forked child would wait for ever."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has ended.
            if name.read_bytes().startswith(b"thr_hvx"):
                return True
    return False
