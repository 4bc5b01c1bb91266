"""Moves two ops off the axes on which HTP computes them wrongly."""

from __future__ import annotations

from typing import Any

import torch
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule, Node

from etnpu.backends.transforms.folding.constant_analysis import is_static
from etnpu.backends.transforms.rewrite.emitter import arguments
from etnpu.backends.transforms.rewrite.rules import DialectEmitter, apply_rules, base_name, is_tensor, on_floats

aten = torch.ops.aten

_QUANTIZE = torch.ops.quantized_decomposed.quantize_per_tensor.default
_DEQUANTIZE = torch.ops.quantized_decomposed.dequantize_per_tensor.default
_EXPANDS = ("expand", "expand_as", "expand_copy", "broadcast_to")


class ScaleBeforeExpanding(ExportPass):
    """In fp16, HTP garbles the product of one number and a tensor that is tiled along its last dim."""

    def call(self, graph_module: GraphModule) -> PassResult:
        return PassResult(graph_module, apply_rules(graph_module, on_floats({"mul": _scale, "div": _scale})))


class CumsumAlongLastDim(ExportPass):
    """In 8 bits, HTP's running sum is right only along the last dim. This runs on the quantized graph."""

    def call(self, graph_module: GraphModule) -> PassResult:
        return PassResult(graph_module, apply_rules(graph_module, on_floats({"cumsum": _cumsum})))


def scaled_tile(node: Node) -> Node | None:
    """The operand of a product or quotient that is tiled along its last dim, if the other is one number."""
    operands: Any = node.args
    for tile, other in (operands[:2], operands[1::-1]):
        is_tile = is_tensor(tile) and base_name(tile) in (*_EXPANDS, "repeat") and is_static(tile.meta["val"])
        if is_tile and (not is_tensor(other) or other.meta["val"].shape.numel() == 1):
            return tile if tile.meta["val"].shape[-1:] != tile.args[0].meta["val"].shape[-1:] else None
    return None


def _scale(node: Node, emit: DialectEmitter) -> Node | None:
    tile = scaled_tile(node)
    if tile is None or base_name(tile) not in _EXPANDS:
        return None
    scaled = emit(node.target, *(tile.args[0] if arg is tile else arg for arg in node.args), **node.kwargs)
    return emit(aten.clone.default, emit(aten.expand.default, scaled, list(node.meta["val"].shape)))


def _cumsum(node: Node, emit: DialectEmitter) -> Node | None:
    named, order = arguments(node), list(range(node.meta["val"].dim()))
    source, result = named["self"], next(iter(node.users), node)
    is_8_bit = source.target == _DEQUANTIZE and result.target == _QUANTIZE and source.args[5].itemsize == 1
    if not is_8_bit or len(order) < 2 or order[named["dim"]] == order[-1]:
        return None

    def encoded(value: Node, like: Node) -> Node:
        return emit(_DEQUANTIZE, emit(_QUANTIZE, value, *like.args[1:]), *like.args[1:])

    order[named["dim"]], order[-1] = order[-1], order[named["dim"]]
    moved = encoded(emit(aten.permute.default, source, order), source)
    summed = encoded(emit(node.target, moved, len(order) - 1, **node.kwargs), result)
    return emit(aten.clone.default, emit(aten.permute.default, summed, order), memory_format=torch.contiguous_format)
