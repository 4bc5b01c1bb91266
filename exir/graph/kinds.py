"""The one table of what each op is. An op's in-place form, and the copy that the edge dialect makes, share its row."""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch
from executorch.exir.passes import dim_order_ops_registry  # noqa: F401  (defines the edge dialect's cast)
from torch.fx import Node

from etnpu._compat.private.exir import EdgeOpOverload, edge_to_aten
from etnpu._compat.private.torch import OpOverload, OpOverloadPacket, schema_of

aten = torch.ops.aten


class Kind(enum.Flag):
    """Join kinds with `|` to ask for any of them."""

    COPY = enum.auto()  # The same values, in the same shape and type.
    CAST = enum.auto()
    RESHAPE = enum.auto()  # The same values in the same order.
    PERMUTE = enum.auto()
    EXPAND = enum.auto()
    REPEAT = enum.auto()
    SLICE = enum.auto()
    REORDER = enum.auto()  # The same values, in an order that no permute gives.
    SPLIT = enum.auto()
    JOIN = enum.auto()
    LOOKUP = enum.auto()  # Some of a tensor's values, picked by another tensor.
    PAD = enum.auto()
    POINTWISE = enum.auto()
    SOFTMAX = enum.auto()
    MATMUL = enum.auto()
    REDUCE = enum.auto()
    QUANTIZE = enum.auto()
    DEQUANTIZE = enum.auto()
    PER_TENSOR = enum.auto()  # A Q or a DQ with one scale.

    # One tensor goes in and one comes out, and the other arguments say where each value goes.
    MOVE = RESHAPE | PERMUTE | EXPAND | REPEAT | SLICE | REORDER
    CONVERSION = QUANTIZE | DEQUANTIZE


_ROWS = {
    Kind.COPY: "alias clone _clone_dim_order contiguous detach lift_fresh",
    Kind.CAST: "to _to_copy _to_dim_order_copy type_as",
    Kind.RESHAPE: "view _unsafe_view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze",
    Kind.PERMUTE: "permute transpose t swapaxes swapdims movedim moveaxis mT numpy_T",
    Kind.EXPAND: "expand expand_as broadcast_to",
    Kind.REPEAT: "repeat tile",
    Kind.SLICE: "slice select narrow",
    Kind.REORDER: "flip roll pixel_shuffle pixel_unshuffle",
    Kind.SPLIT: "split split_with_sizes chunk unbind tensor_split",
    Kind.JOIN: "cat concat concatenate stack",
    Kind.LOOKUP: "index index_select gather embedding",
    Kind.PAD: "pad constant_pad_nd",
    # With those that torch tags as pointwise, `clone` among them.
    Kind.POINTWISE: "where masked_fill gelu silu mish elu selu celu relu6 hardtanh hardswish hardsigmoid leaky_relu"
    " softplus log_sigmoid threshold floor_divide rsub square multiply divide subtract negative absolute clip"
    " __and__ __or__ __xor__",
    Kind.SOFTMAX: "softmax _softmax _safe_softmax",
    Kind.MATMUL: "matmul mm bmm",
    Kind.REDUCE: "sum mean amax amin max min argmax argmin prod any all var std var_mean logsumexp linalg_vector_norm",
    Kind.QUANTIZE | Kind.PER_TENSOR: "quantize_per_tensor",
    Kind.DEQUANTIZE | Kind.PER_TENSOR: "dequantize_per_tensor",
    Kind.QUANTIZE: "quantize_per_channel quantize_per_channel_group quantize_per_token quantize_affine",
    Kind.DEQUANTIZE: "dequantize_per_channel dequantize_per_channel_group dequantize_per_token dequantize_affine",
}
_KINDS = {name: kind for kind, names in _ROWS.items() for name in names.split()}
# These overloads are not what their names say: two read bits as another type, and one is a lookup of positions.
_EXCEPTIONS = {aten.view.dtype, aten.view_copy.dtype, aten.where.default}
_NAMESPACES = ("aten", "dim_order_ops", "quantized_decomposed", "torchao", "pt2e_quant")
_OWN_COPIES = {"index_copy", "_to_copy", "_to_dim_order_copy"}


def aten_op(node: Any) -> OpOverload | None:
    """The ATen or custom op that a node of either dialect calls."""
    target = node.target if isinstance(node, Node) else None
    op = edge_to_aten(target) if isinstance(target, EdgeOpOverload) else target
    return op if isinstance(op, OpOverload) else None


@functools.cache
def base_name(op: OpOverload | None) -> str:
    """`view` for `view_copy` and `add` for `add_`. Empty for a custom op."""
    name = op.overloadpacket.__name__ if op is not None and op.namespace in _NAMESPACES else ""
    name = name if name.endswith("__") else name.removesuffix("_")
    return name if name in _OWN_COPIES else name.removesuffix("_copy")


@functools.cache
def kind_of(op: OpOverload | None) -> Kind:
    if op is None or op in _EXCEPTIONS:
        return Kind(0)
    kind = _KINDS.get(base_name(op), Kind(0))
    return kind & ~Kind.REDUCE | Kind.POINTWISE if torch.Tag.pointwise in op.tags else kind


def is_op(node: Any, *ops: Any) -> bool:
    """Whether `node` calls one of these ops, in either dialect. A packet or a `Kind` stands for all its overloads."""
    op = aten_op(node)
    return op is not None and any(
        op is each or op.overloadpacket is each or (type(each) is Kind and each & kind_of(op)) for each in ops
    )


def is_quantize(node: Any) -> bool:
    """Whether `node` is a Q with one scale."""
    return kind_of(aten_op(node)) == Kind.QUANTIZE | Kind.PER_TENSOR


def is_dequantize(node: Any) -> bool:
    """Whether `node` is a DQ with one scale."""
    return kind_of(aten_op(node)) == Kind.DEQUANTIZE | Kind.PER_TENSOR


def mutates(node: Any) -> bool:
    """Whether the op's schema says that it writes to an operand."""
    op = aten_op(node)
    return op is not None and schema_of(op).is_mutable


def names_of(kinds: Kind) -> list[str]:
    """The base names in the rows of these kinds."""
    return [name for name, kind in _KINDS.items() if kind & kinds]


def edge_ops(kinds: Kind) -> tuple[OpOverloadPacket, ...]:
    """The ops of these kinds that are left after decomposition, for a rule to name."""
    names = [name + suffix for name in names_of(kinds) for suffix in ("", "_copy")]
    packets = (getattr(space, name, None) for space in (aten, torch.ops.dim_order_ops) for name in names)
    return tuple(each for each in packets if each and any(_is_left(op, kinds) for op in each.op_overloads()))


def _is_left(op: OpOverload, kinds: Kind) -> bool:
    is_edge = op.namespace == "dim_order_ops" or not {torch.Tag.core, torch.Tag.view_copy}.isdisjoint(op.tags)
    return is_edge and not op.is_view and bool(kind_of(op) & kinds)
