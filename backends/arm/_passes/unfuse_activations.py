"""Keeps a ReLU or hardtanh as an op where the quantized range of its result does not do its work.

The quantizer leaves `conv -> activation -> Q` with no Q after the convolution, and the backend then drops the
activation and relies on saturation. That is right only if the integer type ends where the activation does. It
does not when the range is shared, as with the other inputs of a `cat`, or is fixed, or is narrower than the
type. There, `conv -> Q -> DQ -> activation -> Q` gives the same integers, since Q never reverses an order.
"""

from __future__ import annotations

import math

import torch
from executorch.backends.arm.constants import DEQUANT_PER_TENSOR_OP, QUANT_PER_TENSOR_OP
from torch.fx import GraphModule, Node

from etnpu._compat.private.arm import FoldAndAnnotateQParamsPass
from etnpu._compat.private.exir import exir_ops
from etnpu.exir.graph.arguments import arguments
from etnpu.exir.graph.builder import Builder

_RELU = exir_ops.edge.aten.relu.default
_HARDTANH = exir_ops.edge.aten.hardtanh.default
_PRODUCERS = (exir_ops.edge.aten.convolution.default, exir_ops.edge.aten.linear.default)


def needs_unfusing(node: Node) -> bool:
    if node.target not in (_RELU, _HARDTANH) or len(node.users) != 1:
        return False
    producer, quantize = node.all_input_nodes[0], next(iter(node.users))
    return (
        producer.target in _PRODUCERS
        and len(producer.users) == 1
        and FoldAndAnnotateQParamsPass.is_foldable(producer)
        and quantize.target == QUANT_PER_TENSOR_OP
        and not _saturation_suffices(node, quantize)
    )


def _saturation_suffices(activation: Node, quantize: Node) -> bool:
    bounds, encoding = arguments(activation), arguments(quantize)
    limits = torch.iinfo(encoding["dtype"])
    if bounds.get("min_val", 0) != 0 or encoding["zero_point"] != limits.min:
        return False
    highest = bounds.get("max_val", math.inf) / encoding["scale"] + encoding["zero_point"]
    return highest > limits.max - 0.5


def unfuse_activations(module: GraphModule) -> bool:
    """Returns whether the graph changed."""
    activations = [node for node in module.graph.nodes if needs_unfusing(node)]
    for activation in activations:
        producer, quantize = activation.all_input_nodes[0], next(iter(activation.users))
        encoding = [arguments(quantize)[name] for name in ("scale", "zero_point", "quant_min", "quant_max", "dtype")]
        build = Builder(activation)
        integers = build(QUANT_PER_TENSOR_OP, producer, *encoding)
        activation.replace_input_with(producer, build(DEQUANT_PER_TENSOR_OP, integers, *encoding))
    return bool(activations)
