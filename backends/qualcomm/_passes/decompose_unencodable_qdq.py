"""Writes as arithmetic the Q and DQ ops of activations that QNN has no encoding for.

QNN's passes erase every Q and DQ and keep its parameters as an encoding of the tensor. For an activation that
works only with one scale that is known when lowering. Dynamic and blockwise quantization have neither.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from executorch.exir.pass_base import ExportPass, PassResult
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etnpu.backends.qualcomm.builders.scatter_form import CANONICAL, LEGACY
from etnpu.exir.graph.arguments import arguments
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.reasons import Cause, Reason, pin_to_cpu
from etnpu.exir.graph.stored import Stored
from etnpu.exir.partition import constant_only_nodes

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed

_FORMS = (
    *(decomposed.quantize_per_channel.default, decomposed.dequantize_per_channel.default),
    *(decomposed.quantize_per_channel_group.default, decomposed.dequantize_per_channel_group.default),
    *(decomposed.quantize_per_tensor.tensor, decomposed.dequantize_per_tensor.tensor),
    *(torch.ops.torchao.quantize_affine.default, torch.ops.torchao.dequantize_affine.default),
)

# fp16 would round some values to the neighbouring code.
_REASON = Reason(Cause.DTYPE, "QNN has no encoding for an activation with several scales, or one made at run time")


class DecomposeUnencodableQdq(ExportPass):
    def __init__(self, edge_program: ExportedProgram) -> None:
        super().__init__()
        self.edge_program = edge_program

    def call(self, graph_module: GraphModule) -> PassResult:
        _refuse_infinite_scales(graph_module)
        nodes = [node for node in graph_module.graph.nodes if node.target in _FORMS]
        constants = (
            constant_only_nodes(graph_module.graph.nodes, Stored.of(self.edge_program).is_weight) if nodes else ()
        )
        nodes = [node for node in nodes if any(source not in constants for source in _must_be_constant(node))]
        for node in nodes:
            pin_to_cpu(node, _REASON)
            _decompose(node)
        return PassResult(graph_module, bool(nodes))


def _refuse_infinite_scales(module: GraphModule) -> None:
    for quantize in module.graph.find_nodes(op="call_function", target=decomposed.quantize_per_tensor.default):
        source, encoding = quantize.all_input_nodes[0], Encoding.of(quantize)
        if encoding and not math.isfinite(encoding.scale) and is_op(source, *CANONICAL, *LEGACY):
            raise ValueError(
                f"{describe(source)} was calibrated with an infinite value, so its scale is {encoding.scale}. "
                "Quantize the model again after etnpu.install()."
            )


def _must_be_constant(node: Node) -> list[Node]:
    return node.all_input_nodes[1:] if is_op(node, Kind.PER_TENSOR) else node.all_input_nodes


def _decompose(node: Node) -> None:
    build, named = Builder(node), arguments(node)
    shape = list(node.meta["val"].shape)
    tiles = [(size // block, block) for size, block in zip(shape, _block(named, shape))]
    tiled = [size for tile in tiles for size in tile]
    per_block = [size for count, _ in tiles for size in (count, 1)]

    def as_float(value: Node, sizes: list[Any]) -> Node:
        return build(aten.reshape.default, build(aten._to_copy.default, value, dtype=torch.float32), sizes)

    value = as_float(named["input"], tiled)
    scale = as_float(named.get("scale") or named["scales"], per_block)
    zero_point = named.get("zero_point") or named.get("zero_points")
    shift = as_float(zero_point, per_block) if zero_point else 0.0
    if is_op(node, Kind.QUANTIZE):
        limits = torch.iinfo(node.meta["val"].dtype)
        low, high = named["quant_min"], named["quant_max"]
        value = build(aten.round.default, build(aten.mul.Tensor, value, build(aten.reciprocal.default, scale)))
        value = build(aten.add.Tensor, value, shift)
        value = build(
            aten.clamp.default, value, limits.min if low is None else low, limits.max if high is None else high
        )
    else:
        value = build(aten.mul.Tensor, build(aten.sub.Tensor, value, shift), scale)
    result = build(aten._to_copy.default, build(aten.reshape.default, value, shape), dtype=node.meta["val"].dtype)
    build.replace_with(result)


def _block(named: dict[str, Any], shape: list[Any]) -> list[Any]:
    """The sizes of the blocks that share a scale."""
    if "block_size" in named:
        return list(named["block_size"])
    if "group_size" in named:
        return [*[1] * (len(shape) - 1), min(named["group_size"], shape[-1])]
    axis = named["axis"] % len(shape) if "axis" in named else None
    return [1 if dim == axis else size for dim, size in enumerate(shape)]
