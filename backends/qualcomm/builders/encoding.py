"""Per-tensor encodings, as QNN's passes record them in `meta["quant_attrs"]`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from executorch.backends.qualcomm.builders.node_visitor import PER_TENSOR_ENCODING
from executorch.backends.qualcomm.utils.constants import (
    QCOM_ENCODING,
    QCOM_QUANT_MAX,
    QCOM_QUANT_MIN,
    QCOM_SCALE,
    QCOM_ZERO_POINT,
)

Encoding = Mapping[str, Any]


def is_per_tensor(encoding: Encoding) -> bool:
    return encoding[QCOM_ENCODING] in PER_TENSOR_ENCODING


def same_encoding(a: Encoding, b: Encoding) -> bool:
    return all(a.get(key) == b.get(key) for key in (QCOM_SCALE, QCOM_ZERO_POINT, QCOM_QUANT_MIN, QCOM_QUANT_MAX))


def is_16_bit(encoding: Any) -> bool:
    return bool(encoding) and is_per_tensor(encoding) and encoding[QCOM_QUANT_MAX] > 255


def encoded_range(encoding: Encoding) -> tuple[float, float]:
    """The values of the lowest and the highest code."""
    scale, zero_point = float(encoding[QCOM_SCALE]), int(encoding[QCOM_ZERO_POINT])
    return (encoding[QCOM_QUANT_MIN] - zero_point) * scale, (encoding[QCOM_QUANT_MAX] - zero_point) * scale


def saturating(quantize: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Extends `NodeVisitor.get_quant_tensor_value`, whose cast wraps a constant that is out of range."""

    @functools.wraps(quantize)
    def get_quant_tensor_value(self: Any, tensor: torch.Tensor, quant_attrs: Encoding, quant_configs: Any) -> Any:
        if tensor.dtype == torch.float32 and is_per_tensor(quant_attrs):
            tensor = tensor.clamp(*encoded_range(quant_attrs))
        return quantize(self, tensor, quant_attrs, quant_configs)

    return get_quant_tensor_value
