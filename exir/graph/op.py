"""The one view of a node, in either dialect: its op, its arguments by name, and its result."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, TypeGuard, cast

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from etnpu._compat.private.exir import EdgeOpOverload
from etnpu._compat.private.torch import has_symbolic_sizes, tree_leaves
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.arguments import arguments
from etnpu.exir.graph.encoding import Encoding, is_quantized
from etnpu.exir.graph.kinds import Kind, aten_op, base_name, edge_ops, is_op
from etnpu.exir.graph.stored import Stored

CASTS = edge_ops(Kind.CAST)


class Op:
    """`op["dim"]` is an argument, however it was passed, and `op.operand("weight")` the view of one."""

    def __init__(self, node: Node, stored: Stored | None = None) -> None:
        self.node = node
        self._stored = stored

    @property
    def aten(self) -> Any:
        """The ATen or custom overload that the node calls, or None."""
        return aten_op(self.node)

    @property
    def name(self) -> str:
        """Without namespace or overload. Empty for a custom op, and for a node that is no op."""
        op = self.aten
        return op.overloadpacket.__name__ if op is not None and base_name(op) else ""

    @property
    def base_name(self) -> str:
        """The name that it shares with its in-place form and its edge form, or `getitem`."""
        return "getitem" if self.node.target is operator.getitem else base_name(self.aten)

    @property
    def dims(self) -> list[int]:
        """The dims of its first operand that it acts on, counted from 0. An op that names none acts on all."""
        given, rank = self.get("dim", self.get("dims")), max(self.source.rank, 1)
        return [dim % rank for dim in ([given] if isinstance(given, int) else given or range(rank))]

    @property
    def is_edge(self) -> bool:
        producer = self.node.all_input_nodes[0] if self.node.target is operator.getitem else self.node
        return isinstance(producer.target, EdgeOpOverload)

    def is_(self, *ops: Any) -> bool:
        return is_op(self.node, *ops)

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return arguments(self.node)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def __contains__(self, name: str) -> bool:
        return name in self.arguments

    def get(self, name: str, default: Any = None) -> Any:
        return self.arguments.get(name, default)

    @property
    def args(self) -> list[Any]:
        """All arguments in the schema's order, with defaults."""
        return list(self.arguments.values())

    def operand(self, name: str) -> Op:
        return Op(self[name], self._stored)

    @property
    def source(self) -> Op:
        """The first tensor that the op reads."""
        return Op(self.node.all_input_nodes[0], self._stored)

    @property
    def value(self) -> Any:
        """The fake result, or of several results the first."""
        value = self.node.meta["val"]
        return value[0] if isinstance(value, list | tuple) and value else value

    @property
    def shape(self) -> list[Any]:
        return list(self.value.shape)

    @property
    def rank(self) -> int:
        return self.value.dim()

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The fake values of all results and operands."""
        return [tensor for node in (self.node, *self.node.all_input_nodes) for tensor in tensors_of(node)]

    @property
    def encoding(self) -> Encoding | None:
        return Encoding.of(self.node)

    @property
    def is_quantized(self) -> bool:
        return is_quantized(self.node)

    @property
    def is_float(self) -> bool:
        """Whether the result is computed in floating point, and not as codes."""
        return self.dtype.is_floating_point and not self.is_quantized

    @property
    def is_weight(self) -> bool:
        return self.stored.is_weight(self.node)

    @property
    def constant(self) -> torch.Tensor | None:
        """The tensor, if the node is a weight."""
        return self.stored.tensor(self.node) if self.is_weight else None

    def number(self, name: str) -> float | None:
        """An argument that is one known number: given as such, or as a weight of one element."""
        given = self.get(name)
        while is_op(given, torch.ops.aten.view_copy):
            given = given.args[0]
        if is_op(given, torch.ops.aten.scalar_tensor):
            given = given.args[0]
        if isinstance(given, Node):
            is_single = is_tensor(given) and statically_known_true(given.meta["val"].numel() == 1)
            tensor = Op(given, self._stored).constant if is_single else None
            return None if tensor is None else tensor.item()
        return given if isinstance(given, int | float) else None

    @property
    def stored(self) -> Stored:
        if self._stored is None:
            self._stored = stored_values(cast(GraphModule, self.node.graph.owning_module))
        return self._stored

    def uses(self, index: int) -> bool:
        """Whether anything reads this one of several results."""
        return any(item.args[1] == index and item.users for item in self.node.users)


def call_key(node: Node) -> Hashable:
    """Equal for two nodes only if one trace serves both."""
    positions = {source: i for i, source in enumerate(node.all_input_nodes)}

    def kind(source: Node) -> Any:
        value = source.meta["val"]
        is_tensor = isinstance(value, torch.Tensor)
        return positions[source], ((value.dtype, value.shape, value.stride()) if is_tensor else value)

    used_results = [getitem.args[1] for getitem in items_of(node)]
    return node.target, repr((map_arg((node.args, node.kwargs), kind), used_results))


def items_of(node: Node) -> list[Node]:
    """The getitems that unpack a node with several results."""
    return list(node.users) if isinstance(node.meta["val"], list | tuple) else []


def shape_of(node: Node) -> list[Any]:
    return list(node.meta["val"].shape)


def dtype_of(node: Node) -> torch.dtype:
    return node.meta["val"].dtype


def tensors_of(node: Node) -> list[torch.Tensor]:
    """The fake values of its results."""
    value = node.meta.get("val")
    values = [value] if isinstance(value, torch.Tensor) else tree_leaves(value)
    return [each for each in values if isinstance(each, torch.Tensor)]


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def is_tensor(value: Any) -> TypeGuard[Node]:
    """Whether an argument is a tensor, as opposed to a number or a symbolic size."""
    return isinstance(value, Node) and isinstance(value.meta.get("val"), torch.Tensor)


def is_float_tensor(value: Any) -> TypeGuard[Node]:
    return is_tensor(value) and dtype_of(value).is_floating_point


def is_static(value: Any) -> bool:
    """Whether `value` is a dense tensor of a known shape."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and all(isinstance(n, int) for n in (*value.shape, *value.stride()))
    )


def has_dynamic_size(node: Node) -> bool:
    """Whether a result or an operand has, or is, a size that is known only at run time."""
    for each in (node, *node.all_input_nodes):
        value = each.meta.get("val")
        for part in value if isinstance(value, list | tuple) else (value,):
            if isinstance(part, torch.SymInt) or (isinstance(part, torch.Tensor) and has_symbolic_sizes(part)):
                return True
    return False


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(statically_known_true(m == n) for m, n in zip(a, b))


def per_dim(sizes: Any, rank: int) -> list[int]:
    """An argument such as `kernel_size`, of which one number may stand for all dims."""
    return (([sizes] if isinstance(sizes, int) else list(sizes)) * rank)[:rank]


def set_value(node: Node, value: Any) -> None:
    """Some passes give several nodes one dict of notes, so it is never edited in place."""
    node.meta = {**{key: item for key, item in node.meta.items() if key not in ("tensor_meta", "spec")}, "val": value}
