"""A model of HTP's cycles, fitted to its compiler's estimates for SA8255 by `benchmarks/op_costs.py`."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from executorch.exir.sym_util import eval_upper_bound
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from etnpu.backends.qualcomm.builders.tensor_encoding import element_bytes
from etnpu.exir.passes.cpu_kernels import aten_op

aten = torch.ops.aten

_START_CYCLES = 10_000
_BOUNDARY_ELEMENTS_PER_CYCLE = 2
_BYTES_PER_CYCLE = 64
_PRODUCTS_PER_CYCLE = 8192  # of one-byte operands
_MATRIX_PRODUCTS = (aten.linear.default, aten.mm.default, aten.bmm.default, aten.matmul.default)
_GATHERS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor)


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
