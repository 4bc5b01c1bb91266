"""The speed-ups of a lowering to QNN."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram

from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.speed.speedups import SPEEDUPS

QNN_SPEEDUPS = (*SPEEDUPS, "shared_weights", "resumed_names")


def copy_for_preprocess(_backend: type, edge_program: ExportedProgram, compile_specs: Any) -> ExportedProgram:
    """QNN's passes and builders replace a weight that they change, and never write into it."""
    return copy_without_weights(edge_program)


def decoding_once(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Extends the reader of compile specs, which starts a program each of the dozen times that a lowering calls it."""
    decode = functools.lru_cache(maxsize=8)(stock)
    return lambda data, *schema: copy.deepcopy(decode(bytes(data), *schema))
