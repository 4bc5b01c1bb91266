"""A model of HTP's cycles, fitted to its compiler's estimates for SA8255: see `benchmarks/op_costs.py`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from executorch.exir.sym_util import eval_upper_bound
from torch.fx import Node

from etnpu._compat.private.torch import tree_leaves
from etnpu.backends.qualcomm.builders.tensor_encoding import element_bytes
from etnpu.backends.qualcomm.utils.target import TILE_SIDE
from etnpu.backends.transforms.layout.rearrangement import Transposition
from etnpu.exir.graph.kinds import aten_op

aten = torch.ops.aten

FAST_RANK = 4
_TILE = (TILE_SIDE, TILE_SIDE, 32)
_SWAPS = ((1, 0), (1, 0, 2), (0, 2, 1), (0, 2, 1, 3))
_REVERSALS = ((2, 1, 0), (0, 3, 2, 1))
_NEVER = 1 << 48  # Rank 5 costs 100,000 cycles or more, rank 6 does not compile, and swaps can do either.
_SLOW_KERNEL = 60  # times the cost of a fast one
_TRANSPOSED_BYTES_PER_CYCLE = 3
_OP_CYCLES = 4000
_BATCH_CYCLES = 400
_START_CYCLES = 10_000
_BOUNDARY_ELEMENTS_PER_CYCLE = 2
_BYTES_PER_CYCLE = 64
_PRODUCTS_PER_CYCLE = 8192  # of one-byte operands
_MATRIX_PRODUCTS = (aten.linear.default, aten.mm.default, aten.bmm.default, aten.matmul.default)
_GATHERS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor)


def tiled_elements(shape: Sequence[int]) -> int:
    """How many elements HTP visits for a tensor: it stores the last three dims in whole tiles."""
    padded = (1,) * (len(_TILE) - len(shape)) + tuple(shape)
    tiles = (-(-size // side) * side for size, side in zip(padded[-len(_TILE) :], _TILE))
    return math.prod(padded[: -len(_TILE)]) * math.prod(tiles)


def transpose_cycles(stage: Transposition, bytes_each: int = 2) -> int:
    """Only a swap of two neighbouring stretches of dims has a fast kernel for every shape."""
    sizes, order = stage
    if len(sizes) > FAST_RANK:
        return _NEVER
    if order not in _SWAPS and min(sizes) <= 3:
        factor = _SLOW_KERNEL
    elif order in _SWAPS:
        factor = 2 if min(sizes[-1], sizes[order[-1]]) < 8 else 1
    else:
        factor = 2 if order in _REVERSALS else 5
    batch = sizes[0] if len(sizes) == FAST_RANK else 1
    return (
        _OP_CYCLES
        + _BATCH_CYCLES * (batch // 16 * 16)
        + math.prod(sizes) * bytes_each * factor // _TRANSPOSED_BYTES_PER_CYCLE
    )


def explained_cycles(node: Node) -> int:
    """What an op would cost if only its multiplications and the bytes that it touches counted."""
    op, results = aten_op(node), _elements(node)
    read = () if op in _GATHERS else node.all_input_nodes
    moved = sum(_elements(tensor) * element_bytes(tensor) for tensor in (node, *read) if _elements(tensor))
    if op in _MATRIX_PRODUCTS:
        depth = eval_upper_bound(node.all_input_nodes[0].meta["val"].shape[-1])
    elif op is aten.convolution.default:
        depth = math.prod(node.all_input_nodes[1].meta["val"].shape[1:])
    else:
        return moved // _BYTES_PER_CYCLE
    return moved // _BYTES_PER_CYCLE + results * depth * element_bytes(node) // _PRODUCTS_PER_CYCLE


def boundary_cycles(node: Node, is_weight: Callable[[Node], bool]) -> int:
    """What a graph of this one op spends on starting, and on converting its inputs and outputs."""
    tensors = (node, *(each for each in node.all_input_nodes if not is_weight(each)))
    return _START_CYCLES + sum(map(_elements, tensors)) // _BOUNDARY_ELEMENTS_PER_CYCLE


def _elements(node: Node) -> int:
    tensors = (value for value in tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor))
    return sum(math.prod(map(eval_upper_bound, tensor.shape)) for tensor in tensors)
