"""What it takes to run, recompile and simulate a QNN delegate on the desktop."""

from __future__ import annotations

import contextlib
from typing import Any

from executorch.backends.qualcomm.utils import constants
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from torch.fx import Node

from etnpu.backends.qualcomm.sdk import ensure_sdk
from etnpu.exir.encoding import Encoding

_FIELDS = (constants.QCOM_SCALE, constants.QCOM_ZERO_POINT, constants.QCOM_QUANT_MIN, constants.QCOM_QUANT_MAX)


def compiler_session(compile_specs: list[Any]) -> contextlib.AbstractContextManager[None]:
    ensure_sdk()
    return QnnManagerContext({"forward": compile_specs})


def folded_encoding(node: Node, reader: Node | None = None) -> Encoding | None:
    """The encoding that HTP gives to `node`, or converts it to for `reader`.

    QNN's edge passes delete the Q and DQ nodes of activations, and keep only these notes of them.
    """
    if reader is None:
        attributes = node.meta.get(constants.QCOM_QUANT_ATTRS)
    else:
        attributes = node.meta.get(constants.QCOM_REQUANTIZE, {}).get(reader.name)
    fields = [(attributes or {}).get(field) for field in _FIELDS]
    # Other encodings are of weights, whose DQ nodes stay in the graph.
    return Encoding(*fields) if all(isinstance(field, int | float) for field in fields) else None  # type: ignore[arg-type]
